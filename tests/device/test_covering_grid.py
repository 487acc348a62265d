"""Every op, model, defense, attack and switch runs once on a simulated device, through the whole command."""

import inspect
import json
from contextlib import nullcontext

import pytest

from robustbench_nas.execution.scheduler import run_stages
from robustbench_nas.plugins.registry import available, find
from robustbench_nas.store.run_folder import RunFolder
from tests.command import rbnas
from tests.device.faults import padded_pooling
from tests.device.simulated import simulated

pytestmark = pytest.mark.slow

# Each plugin gets those of these options that it has.
CHEAP = {"steps": 2, "queries": 5, "targets": 1, "effort": 0.05}
CHEAP |= {"channels": 2, "cells": 3, "depth": 10, "width": 0.1}
SPARSE = '"cascade:effort=0.1", "square:queries=3"'
OWN_OPTIONS = {
    "l2lda": ["steps=2,width=4"],
    "learned": [],  # It has a row of its own, because it trains an attacker.
    "gaussian": [],  # It has a row of its own, because it needs L2.
    "timm": ["test_resnet"],
    "torchattacks": ["PGD"],
    # These are other sizes of a model that is covered, or another library's work that has no small size.
    **dict.fromkeys(["abanditnas-6-larger", "abanditnas-10", "wrn-28-10", "wrn-34-10"], ()),
    **dict.fromkeys(["torchvision", "hf", "robustbench", "autoattack"], ()),
}


@pytest.fixture(autouse=True)
def short_estimate(monkeypatch):
    """On the simulated device, timing the networks would take all the time that it may."""
    monkeypatch.setattr("robustbench_nas.planning.cost.yardstick.BRIEF_SECONDS", 0.5)


def every(kind):
    def cheap(name):
        takes = inspect.signature(find(kind, name).load()).parameters
        return [",".join(f"{option}={value}" for option, value in CHEAP.items() if option in takes)]

    options = {name: OWN_OPTIONS[name] if name in OWN_OPTIONS else cheap(name) for name in available(kind)}
    return json.dumps([f"{name}:{each}".rstrip(":") for name in options for each in options[name]])


def covering_grid(models):
    return f"""
dataset = "digits"
eps = 0.05
test_images = 8
ranking_attack = ""
attacks = ["fgsm"]
defenses = ["fgsm-rs"]
network.channels = 2

[search]
space = "edges"
ops = {json.dumps(list(available("ops")))}
channels = 2
cells = 2
nodes = 1
reductions = [1]
batch_size = 4
epoch_images = 4
held_out = 4
trials = 4
scorer = "shared-weights:objective=0.5"
check_steps = 1
fused = true

[train]
epochs = 1
batch_size = 4
epoch_images = 8
held_out = 4
check_steps = 1

[tables.search]
strategies = ["random"]

[tables.models]
attacks = []
models = {models}

[tables.defenses]
models = ["lenet:width=0.1"]
defenses = {every("defenses")}

[tables.switches]
models = ["wrn:depth=10,width=0.1"]
attacks = []
rows.speed = {{ label = "speed", train = {{ precision = "bf16", fused = true, compile = true }} }}
rows.weights = {{ label = "weights", train = {{ average = 0.5, awp = 0.01, optimizer = "adam" }} }}
rows.images = {{ label = "images", train = {{ pad = 1, flip = true, cutout = 2, mixup = 1, cutmix = 1 }} }}

# Attacks skip the images that a model gets wrong, so this one has to learn something.
[tables.attacks]
models = ["lenet:width=0.1"]
defenses = ["standard"]
train = {{ optimizer = "adam", lr = 0.02, batch_size = 64, epoch_images = 1280 }}
rows.learned = {{ label = "learned", attacks = ["learned:defense=rnn-adv,steps=2"], train.epoch_images = 64 }}
rows.linf.attacks = {every("attacks")}
rows.l2 = {{ label = "l2", norm = "l2", eps = 0.2, attacks = ["cascade:effort=0.05", "fgsm (black-box)"] }}
rows.l0 = {{ label = "l0", norm = "l0", eps = 1, attacks = [{SPARSE}] }}
rows.patch = {{ label = "patch", norm = "patch", eps = 1, attacks = [{SPARSE}] }}
rows.smoothed = {{ norm = "l2", eps = 0.05, sigma = 0.1, defenses = ["gaussian"], attacks = ["fgsm"] }}
"""


def bench(tmp_path, models, *flags):
    (tmp_path / "grid.toml").write_text(covering_grid(models))
    run = RunFolder(tmp_path / "run")
    result = rbnas("bench", "--grid", tmp_path / "grid.toml", "--out", run.root, "--yes", *flags)
    assert result.code == 0, result.err
    assert "Leaderboard" in result.out
    records = [run.stage(stage.key).record() for stage in run.manifest().stages]
    assert [record.key for record in records if not record.self_checks] == []
    return records


def test_on_two_cuda_devices_with_the_pooling_fault(tmp_path, monkeypatch):
    monkeypatch.setitem(run_stages.__kwdefaults__, "compute", "tests.device.worker:compute_stage")
    with simulated(gpus=2, faults=[padded_pooling]):
        records = bench(tmp_path, every("models"))
    assert {record.environment.hardware for record in records} == {"Simulated GPU 0", "Simulated GPU 1"}
    assert not any(check.avoided for record in records for check in record.self_checks)


def test_as_mps(tmp_path):
    with simulated("mps"):
        # The other models have the same kinds of layer, and would double the time.
        records = bench(tmp_path, '["timm:test_resnet"]', "--device", "mps")
    assert {record.environment.device for record in records} == {"mps"}


@pytest.mark.parametrize("device", ["simulated", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize(
    "space, scorers",
    [
        (
            "residual:max_multiply_adds=1e5,stages=2,max_blocks=1",
            ["training:images=8", "naswot", "grad-norm"],
        ),
        ("edges", ["shared-weights"]),
    ],
)
def test_an_audits_scorers_run_on_cuda(tmp_path, device, space, scorers):
    keys = ["train.epochs=1", "train.epoch_images=8", "train.held_out=4", "search.held_out=4"]
    if space == "edges":
        keys += ["network.channels=2", "search.channels=2", "search.epoch_images=4", "search.trials=2"]
        keys += ["search.cells=1", "search.nodes=2", "search.reductions=[0]"]
    flags = [*(f"--scorer={scorer}" for scorer in scorers), *(f"--set={key}" for key in keys)]
    flags += ["--space", space, "--recipe", "fast", "--dataset", "digits", "--eps", "0.1"]
    flags += ["--networks", "5", "--seeds", "1", "--held-out", "4"]
    with simulated() if device == "simulated" else nullcontext():
        result = rbnas(
            "audit-search", *flags, "--device", "cuda", "--workers", "1", "--out", tmp_path, "--yes"
        )
    assert result.code == 0, result.err
    run = RunFolder(tmp_path)
    records = [run.stage(folder.name).record() for folder in tmp_path.glob("stages/*")]
    assert {record.environment.device for record in records} == {"cuda"}
    assert all(record.self_checks for record in records)
