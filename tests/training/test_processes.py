"""A training in parts, or in several processes, is the training of one process on whole batches."""

import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import robustbench_nas as rb
from benchmarks.processes import family, torchrun
from robustbench_nas import methods
from robustbench_nas.api.torchrun import leading
from robustbench_nas.execution.helpers import helped_on
from robustbench_nas.plugins.objects import named
from robustbench_nas.plugins.registry import available
from robustbench_nas.runtime.process_group import current_group, joined, open_rendezvous
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.testing import check_defense
from robustbench_nas.training.step.synchronised import Synchronised
from tests.execution.fakes import wait_until
from tests.training.helpers import IMAGES, THREAT, small_network, stop, trained, trainer_of

EXAMPLE = f"{Path(__file__).parents[2]}/registry/example_plugin/self_adaptive.py:SelfAdaptive"
MINE = """
import torch
from torch import nn
from robustbench_nas import methods
from robustbench_nas.runtime.process_group import current_group

def plain():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.SiLU(), nn.Flatten(), nn.Linear(144, 10))

def normed():
    layers = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(144, 10))

class Counting(methods.Method):
    def setup(self):
        self.register_per_example("draws", torch.zeros(self.examples, dtype=torch.int64))

    def loss(self, model, x, y, threat, generator, index):
        if not self.logged:
            self.log("drawn", self.draws.sum())
        self.draws.index_add_(0, index, torch.ones_like(index))
        return methods.cross_entropy(model(x), y).mean()

class Sometimes(nn.Module):
    # Its second branch has a gradient only in some processes, and its third in none.

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(64, 10) for _ in range(3))

    def forward(self, x):
        logits, rare = self.branches[0](x.flatten(1)), (x.flatten(1).mean(1, keepdim=True) - 0.2).relu()
        return logits + rare * self.branches[1](x.flatten(1)) if rare.any() else logits

class Unchecked(nn.Module):
    def forward(self, x):
        if not (self.training or x.requires_grad) and current_group().rank and len(x) > 4:
            raise ValueError("a damaged image")
        return x

def unchecked():
    return nn.Sequential(Unchecked(), *plain())

def noisy(model, x, y, threat, generator):
    return nn.functional.cross_entropy(model(x + threat.eps * generator.normal(*x.shape[1:])), y)

def faulty(model, x, y, threat, generator):
    if torch.distributed.is_initialized() and torch.distributed.get_rank():
        raise ValueError("a damaged image")
    return nn.functional.cross_entropy(model(x), y)

class Remembering(methods.Method):
    def setup(self):
        self.register_per_example("delta", torch.zeros(self.examples, *self.image_shape))

    def loss(self, model, x, y, threat, generator, index):
        start = x + self.delta[index]
        x_adv = methods.pgd_examples(model, x, y, threat, generator, steps=1, step=0.02, start=start)
        self.delta[index] = x_adv - x
        return methods.cross_entropy(model(x_adv), y).mean()
"""
# In L2, rounding moves an attack's step a little. In L-infinity it may flip a sign.
TASK = {"dataset": "digits", "eps": 0.3, "norm": "l2", "models": ["mine.py:plain"], "ranking_attack": ""}
SHORT = {
    "epochs": 2,
    "epoch_images": 64,
    "batch_size": 32,
    "held_out": 8,
    "check_steps": 1,
    "optimizer": "sgd",
    "lr": 0.05,
}
DEFENSES = [
    *(
        name + ":steps=2" * (name in ("pgd", "trades", "mart", "rnn-adv", "rnn-trades", "l2lda"))
        for name in available("defenses")
        if name not in ("me-net", "ibp", "mtl-ibp")  # These draw at random, or keep running statistics.
        and name != "gaussian"  # It needs another norm.
    ),
    "mine.py:noisy",
]
ROWS = {
    "defenses": {"defenses": DEFENSES},
    "noise": {"defenses": ["gaussian"], "norm": "l2"},
    "state": {
        "defenses": ["mine.py:Remembering"],
        "train": {"epoch_images": 900, "batch_size": 300, "awp": 0.01},
    },
    "unused": {"models": ["mine.py:Sometimes"], "defenses": ["fgsm-rs:step_ratio=1"]},
    "awp": {"defenses": ["rnn-adv:steps=1"], "train": {"awp": 0.01, "average": 0.5}},
    "muon": {
        "defenses": ["trades:steps=1"],
        "train": {"optimizer": "muon", "lr": 0.01, "awp": 0.01, "awp_from": 0.3, "mixup": 1, "pad": 1},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("processes")
    (folder / "mine.py").write_text(MINE)
    return folder


def models_of(folder, name, rows=ROWS, train=None, **keys):
    """The weights and the result of each row."""
    grid = TASK | {"train": SHORT | (train or {}), "tables": {"all": {"rows": rows}}} | keys
    with pytest.MonkeyPatch.context() as patches:
        patches.chdir(folder)
        patches.setattr("robustbench_nas.api.runs.Run.estimate", lambda *_: 0)
        patches.setattr("robustbench_nas.api.runs.write_report", lambda *_, **__: None)
        report = rb.bench(grid, out=name, workers=1, progress=False)
    stages = {row.defense: RunFolder(folder / name).stage(row.models[0]) for row in report.tables[0].rows}
    return {
        defense: (load_file(stage.model_file), stage.record().result) for defense, stage in stages.items()
    }


def assert_alike(found, expected):
    assert found.keys() == expected.keys()
    for name, (weights, result) in expected.items():
        floats = {key: value for key, value in weights.items() if value.is_floating_point()}
        assert floats, name
        for key, value in floats.items():
            assert torch.allclose(found[name][0][key], value, atol=2e-5), (name, key)
        assert found[name][1].epochs[-1].loss == pytest.approx(result.epochs[-1].loss, rel=1e-4), name
        assert found[name][1].held_out_loss == pytest.approx(result.held_out_loss, rel=1e-3), name


@pytest.fixture(scope="module")
def alone(folder):
    return models_of(folder, "alone")


@pytest.mark.slow
def test_accumulation_gives_the_weights_of_whole_batches(folder, alone):
    found = models_of(folder, "parts", train={"batch_parts": 3})
    assert_alike(found, alone)
    assert {result.batch_parts for _, result in found.values()} == {3}


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 3])
def test_several_processes_give_the_weights_of_one(folder, alone, processes, monkeypatch):
    # One group serves all rows, as on Slurm. Starting one for each would take minutes.
    monkeypatch.chdir(folder)
    with helped_on(["cpu"] * (processes - 1)):
        found = models_of(folder, f"team{processes}", train={"batch_parts": processes})
    assert_alike(found, alone)
    assert {result.processes for _, result in found.values()} == {processes}


@pytest.mark.slow
def test_with_batch_norm_two_processes_train_as_two_parts_do(folder, monkeypatch):
    rows = {"normed": {"models": ["mine.py:normed"], "defenses": ["pgd:steps=2", "rnn-adv:steps=1"]}}
    whole, halved = (models_of(folder, f"normed{parts}", rows, {"batch_parts": parts}) for parts in (1, 2))
    monkeypatch.chdir(folder)
    with helped_on(["cpu"]):
        found = models_of(folder, "normed group", rows)
    for name, (weights, result) in found.items():
        assert (result.processes, result.batch_parts) == (2, 2)
        # One process moves the running statistics once for each part.
        for key in (key for key in weights if key.endswith(("weight", "bias"))):
            torch.testing.assert_close(weights[key], halved[name][0][key], atol=2e-5, rtol=0)
        assert not torch.allclose(weights["model.0.weight"], whole[name][0]["model.0.weight"], atol=1e-4)


@pytest.mark.slow
def test_no_write_to_an_example_is_lost_though_it_is_drawn_twice(folder, monkeypatch):
    monkeypatch.chdir(folder)
    keys = {"balance": True, "epoch_images": 1001, "batch_size": 300}
    with helped_on(["cpu"]):
        ((_, result),) = models_of(
            folder, "counted", {"one": {"defenses": ["mine.py:Counting"]}}, keys
        ).values()
    assert [epoch.logged["drawn"] for epoch in result.epochs] == [0, 1001]


@pytest.mark.slow
def test_a_group_finds_the_same_on_held_out_images_and_outlasts_a_check_that_fails_in_a_helper(
    folder, monkeypatch
):
    def result(name, model, **train):
        rows = {"one": {"models": [f"mine.py:{model}"], "defenses": ["pgd:steps=1,mode=eval"]}}
        ((_, found),) = models_of(folder, name, rows, train).values()
        return found

    checked = {"held_out": 101, "check": "thorough", "average": 0.5, "epoch_images": 320}
    expected = result("checked", "plain", **checked, batch_parts=2)
    monkeypatch.chdir(folder)
    with helped_on(["cpu"]):
        failing = result("unchecked", "unchecked", held_out=40)
        found = result("checked group", "plain", **checked)
    assert [epoch.clean for epoch in failing.epochs] == [None, None]
    assert any("another process" in warning.message for warning in failing.warnings)
    assert 0 < expected.epochs[-1].robust < expected.epochs[-1].clean < 1
    for one, other in zip(found.epochs, expected.epochs, strict=True):
        assert (one.clean, one.robust) == (other.clean, other.robust)
    assert found.held_out_loss == pytest.approx(expected.held_out_loss, rel=1e-4)
    assert (found.processes, found.warnings) == (2, expected.warnings)


def test_a_network_with_its_own_synchronised_layers_is_refused_in_several_processes(tmp_path):
    (tmp_path / "net.py").write_text(
        MINE + "def synced():\n    return nn.SyncBatchNorm.convert_sync_batchnorm(normed())"
    )
    with pytest.raises(rb.InputError, match="SyncBatchNorm"):
        rb.train(f"{tmp_path}/net.py:synced", dataset="digits", eps=0.1, set={"processes": 2}, progress=False)


def test_under_torchrun_one_node_keeps_to_loopback_and_a_gpu_is_not_awaited_for_long(monkeypatch):
    variables = {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "RANK": "0"}
    monkeypatch.setattr(os, "environ", variables)

    def start(*_, timeout, **__):
        assert timeout.total_seconds() <= 1800
        assert variables["GLOO_SOCKET_IFNAME"] == variables["NCCL_SOCKET_IFNAME"] == socket.if_indextoname(1)
        raise ConnectionError

    monkeypatch.setattr(torch.distributed, "init_process_group", start)
    with pytest.raises(ConnectionError), leading():
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="it finds threads in /proc")
def test_no_thread_of_gloo_outlasts_a_group_that_is_still_referred_to():
    def threads():
        return set(Path("/proc/self/task").iterdir())

    store, _ = open_rendezvous(1, on_one_machine=True)
    before = threads()
    with joined(0, 1, store) as group:
        torch.distributed.all_reduce(torch.ones(3), group=group.on_host)
        started = threads() - before
    assert started
    wait_until(lambda: not started & threads(), seconds=5)


class Greedy(nn.Sequential):
    def forward(self, x):
        if len(x) > 10 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x)


def test_a_batch_that_does_not_fit_is_cut_and_the_record_says_so(tmp_path):
    keys = {f"train.{key}": value for key, value in (SHORT | {"epoch_images": 64}).items()}
    with pytest.warns(match="training-split-batches.*4 parts"):
        rb.train(
            Greedy(*small_network()),
            dataset="digits",
            eps=0.1,
            defense="fgsm-rs",
            set=keys,
            out=tmp_path,
            progress=False,
        )
    (result,) = (json.loads(file.read_text())["result"] for file in tmp_path.glob("stages/*/result.json"))
    assert result["batch_parts"] == 4
    assert "training-unchecked" not in str(result["warnings"])


def test_the_record_of_cut_batches_outlasts_a_resume_with_more_memory(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, finer=2, progress=stop)
    result = trained(tmp_path)[1]
    assert result.batch_parts == 2 and "training-split-batches" in [one.code for one in result.warnings]


@pytest.mark.slow
def test_a_helper_with_a_bad_device_is_left_out():
    said = []
    with helped_on(["cuda:99", "cpu"], said.append):
        assert current_group().size == 2
    assert len(said) == 1 and "cuda:99 is left out" in said[0]


@pytest.mark.slow
def test_an_error_in_a_helper_alone_fails_the_stage_once_with_its_message(folder):
    words = [word.replace("pgd:steps=3", "mine.py:faulty") for word in command("faulty", "--set=processes=2")]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "a damaged image" in done.stderr and "Trying again" not in done.stderr


def test_only_the_pass_of_the_loss_goes_through_synchronised_layers():
    model, plain, x, kinds = small_network(), small_network(), torch.rand(8, 1, 8, 8), []
    model.register_forward_pre_hook(lambda *_: kinds.append(type(model[1])))
    for network in (Synchronised(model), plain):
        methods.pgd_examples(
            network, x, IMAGES.labels[:8], THREAT, rb.ImageGenerator(0, torch.arange(8)), steps=2
        )
        network(x)
    assert [*kinds, type(model[1])] == [nn.BatchNorm2d, nn.BatchNorm2d, nn.SyncBatchNorm, nn.BatchNorm2d]
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


class Weighting(methods.Method):
    def setup(self):
        self.weights = torch.zeros(10, requires_grad=True)
        self.optimizer = torch.optim.Adam([self.weights], 0.05)
        self.schedule = torch.optim.lr_scheduler.StepLR(self.optimizer, 3, 0.5)

    def loss(self, model, x, y, threat, generator, index):
        losses = methods.cross_entropy(model(x), y)
        self.optimizer.zero_grad()
        (-self.weights.softmax(0)[y] * losses.detach()).mean().backward()
        self.optimizer.step()
        self.schedule.step()
        return (10 * self.weights.detach().softmax(0)[y] * losses).mean()


def test_a_defenses_own_optimiser_resumes(tmp_path):
    whole, _ = trained(tmp_path / "whole", name := named("defenses", Weighting))
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, name, progress=stop)
    torch.testing.assert_close(trained(tmp_path, name)[0].state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_an_index_leads_to_the_row_in_the_dataset_whatever_is_held_or_left_out():
    class LookingUp(methods.Method):
        def loss(self, model, x, y, threat, generator, index):
            rows = self.rows[index]
            assert self.examples == 180 and torch.equal(y, IMAGES.labels[rows]) and rows.min() >= 20
            return methods.cross_entropy(model(x), y).mean()

    data = {
        split: (IMAGES.pixels[:count], IMAGES.labels[:count])
        for split, count in (("train", 200), ("test", 20))
    }
    rb.train(
        small_network(), dataset=data, eps=0.1, defense=LookingUp, set={"train.epochs": 3}, progress=False
    )


def test_an_object_cannot_go_to_other_processes():
    with pytest.raises(rb.InputError, match="exists only in this process"):
        rb.train(small_network(), dataset="digits", eps=0.1, set={"processes": 2}, progress=False)


def test_the_example_method_is_short_keeps_its_contract_and_resumes_to_the_same_bits(tmp_path):
    source = Path(EXAMPLE.rpartition(":")[0]).read_text()
    assert len(source.splitlines()) < 50
    assert re.findall(".*robustbench_nas.*", source) == ["from robustbench_nas import methods"]
    check_defense(EXAMPLE)

    def run(name, **options):
        return trained(
            tmp_path / name,
            f"{EXAMPLE}:steps=1,start=0.1,decay=0.5",
            epoch_images=None,
            batch_size=400,
            **options,
        )

    model, result = run("whole")
    with pytest.raises(KeyboardInterrupt):
        run("stopped", progress=stop)
    resumed, resumed_result = run("stopped")
    torch.testing.assert_close(resumed.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert resumed_result == result
    first, second, third = (epoch.logged["confidence"] for epoch in result.epochs)
    assert 1 > first > second and third < first
    assert (tmp_path / "stopped/curves.csv").read_text().startswith("epoch,lr,loss,clean,robust,confidence\n")


def test_a_method_learns_its_examples_and_the_progress():
    class Noting(methods.Method):
        def loss(self, model, x, y, threat, generator, index):
            assert torch.equal(y, IMAGES.labels[index])
            self.log("progress", self.progress)
            return methods.trades_loss(
                model, x, methods.trades_examples(model, x, threat, generator, steps=1), y
            )

    trainer = trainer_of(name := named("defenses", Noting), epochs=2)
    trainer.run_epoch(1)
    assert trainer.logged == {"progress": pytest.approx(0.75)}, name
    assert (trainer.defense.examples, trainer.defense.classes, trainer.defense.image_shape) == (
        len(IMAGES),
        10,
        (1, 8, 8),
    )


def command(out, *more, launcher=(), device="cpu"):
    keys = SHORT | {"epochs": 40, "epoch_images": 640, "lr": 0.01}
    words = [
        "train",
        "mine.py:plain",
        "--dataset",
        "digits",
        "--eps",
        "0.3",
        "--norm",
        "l2",
        "--defense",
        "pgd:steps=3",
    ]
    settings = (f"--set=train.{key}={value}" for key, value in keys.items())
    return [
        sys.executable,
        *launcher,
        "-m",
        "robustbench_nas",
        *words,
        *settings,
        "--out",
        out,
        "--device",
        device,
        *more,
    ]


def descendants(process):
    return list(family(process))[1:]


def kill_one(scheduler, victim, out, pause):
    """After the next checkpoint. The others must end promptly."""
    started = time.time_ns()
    wait_until(lambda: any(file.stat().st_mtime_ns > started for file in out.glob("stages/*/checkpoint.pt")))
    time.sleep(pause)
    os.kill((group := descendants(scheduler))[victim], signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, group)), seconds=20)


def is_running(process):
    try:
        return "zombie" not in Path(f"/proc/{process}/status").read_text()
    except OSError:
        return False


def assert_same_model(first, second, atol=1e-4):
    (one,), (other,) = (folder.glob("stages/train-*/model.safetensors") for folder in (first, second))
    torch.testing.assert_close(load_file(one), load_file(other), rtol=0, atol=atol)


@pytest.fixture(scope="module")
def undisturbed(folder):
    subprocess.run(command("undisturbed"), cwd=folder, check=True)
    return folder / "undisturbed"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it finds processes in /proc")
def test_killing_any_process_at_random_moments_loses_nothing(folder, undisturbed):
    draw, out = random.Random(0), folder / "killed"
    with subprocess.Popen(
        command(out, "--set=processes=2"), cwd=folder, stderr=subprocess.PIPE, text=True
    ) as process:
        for victim in (1, 0, 1):
            kill_one(process.pid, victim, out, pause=draw.uniform(0, 0.5))
        said = process.communicate()[1]
    assert process.returncode == 0 and said.count("Trying again") == 3, said
    assert next(out.glob("stages/*/log.txt")).read_text().count("Resuming after epoch") == 3
    assert_same_model(out, undisturbed)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it finds processes in /proc")
def test_a_training_under_torchrun_resumes_with_another_number_of_processes(folder, undisturbed):
    out, options = folder / "torchrun", {"cwd": folder, "env": os.environ | {"GLOO_SOCKET_IFNAME": "lo"}}
    with subprocess.Popen(command(out, launcher=torchrun(3)), **options) as process:
        wait_until(lambda: list(out.glob("stages/*/checkpoint.pt")))
        os.kill(descendants(process.pid)[-1], signal.SIGKILL)
        assert process.wait(60) != 0
    printed = subprocess.check_output(command(out, launcher=torchrun(2)), text=True, **options)
    assert len(printed.splitlines()) == 1
    assert "Resuming after epoch" in Path(printed.strip()).with_name("log.txt").read_text()
    assert_same_model(out, undisturbed)


@pytest.mark.cuda
@pytest.mark.parametrize("more", [[], ["--set=train.sync_batch_norm=true"]])
def test_two_gpus_give_the_weights_of_one(folder, more):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    for processes in (1, 2):
        words = command(f"cuda{processes}{len(more)}", f"--set=processes={processes}", *more, device="cuda")
        subprocess.run(
            [word.replace(":plain", ":normed" if more else ":plain") for word in words],
            cwd=folder,
            check=True,
        )
    assert_same_model(folder / f"cuda1{len(more)}", folder / f"cuda2{len(more)}", atol=0.02)


@pytest.mark.cuda
def test_nccl_starts_and_adds_up_beside_gloo():
    store, _ = open_rendezvous(1, on_one_machine=True)
    with joined(0, 1, store):
        for device in ("cuda", "cpu"):
            torch.distributed.all_reduce(ones := torch.ones(3, device=device))
            assert ones.tolist() == [1, 1, 1]
