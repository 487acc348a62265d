"""A training in parts, or in several processes, is the training of one process on whole batches."""

import json
import os
import random
import re
import signal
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
from robustbench_nas.execution.helpers import helped_on
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.planning.storing import store_specs
from robustbench_nas.plugins.objects import named
from robustbench_nas.plugins.registry import available
from robustbench_nas.runtime.team import current_team, joined, open_meeting
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.testing import check_defense
from robustbench_nas.training.parts import Sharing
from robustbench_nas.training.synchronised import synchronising
from robustbench_nas.training.whole_draws import WholeDraws
from tests.execution.fakes import wait_until
from tests.training.helpers import IMAGES, small_network, stop, trained, trainer_of

EXAMPLE = f"{Path(__file__).parents[2]}/registry/example_plugin/self_adaptive.py:SelfAdaptive"
MINE = """
import torch
from torch import nn
from robustbench_nas import methods
from robustbench_nas.runtime.team import current_team

def plain():
    return nn.Sequential(nn.Conv2d(1, 4, 3), nn.SiLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(144, 10))

def normed():
    layers = nn.Conv2d(1, 4, 3, bias=False), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(144, 10))

class Noise(nn.Module):
    def forward(self, x):
        return x + 0.3 * torch.randn_like(x)

def random():
    return nn.Sequential(Noise(), *plain())

class Unchecked(nn.Module):
    def forward(self, x):
        if not (self.training or x.requires_grad) and current_team().rank and len(x) > 4:
            raise ValueError("a damaged image")
        return x

def unchecked():
    return nn.Sequential(Unchecked(), *plain())

def noisy(model, x, y, threat, generator):
    return nn.functional.cross_entropy(model(x + threat.eps * torch.randn_like(x)), y)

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
        name + ":steps=2" * (name in ("pgd", "trades", "mart", "me-net", "rnn-adv", "rnn-trades", "l2lda"))
        for name in available("defenses")
    ),
    "mine.py:noisy",
]
ROWS = {
    "defenses": {"defenses": DEFENSES},
    "state": {
        "defenses": ["mine.py:Remembering"],
        "train": {"epoch_images": 900, "batch_size": 300, "awp": 0.01},
    },
    "awp": {"defenses": ["rnn-adv:steps=1"], "train": {"awp": 0.01, "average": 0.5}},
    "muon": {
        "defenses": ["trades:steps=1"],
        "train": {"optimizer": "muon", "lr": 0.01, "awp": 0.01, "awp_from": 0.3, "mixup": 1, "pad": 1},
    },
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sharing")
    (folder / "mine.py").write_text(MINE)
    return folder


def models_of(folder, name, rows=ROWS, train=None, **keys):
    """The weights and the result of each row."""
    grid = TASK | {"train": SHORT | (train or {}), "tables": {"all": {"rows": rows}}} | keys
    with pytest.MonkeyPatch.context() as patches:
        patches.chdir(folder)
        patches.setattr("robustbench_nas.api.runs.Run.estimate", lambda *_: 0)
        patches.setattr("robustbench_nas.api.runs.write_report", lambda *_: None)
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


def test_accumulation_gives_the_weights_of_whole_batches(folder, alone):
    found = models_of(folder, "parts", train={"batch_parts": 3})
    assert_alike(found, alone)
    assert {result.batch_parts for _, result in found.values()} == {3}


@pytest.mark.slow
@pytest.mark.parametrize("processes", [2, 3])
def test_several_processes_give_the_weights_of_one(folder, alone, processes, monkeypatch):
    # One team serves all rows, as on Slurm. Starting one for each would take minutes.
    monkeypatch.chdir(folder)
    with helped_on(["cpu"] * (processes - 1)):
        found = models_of(folder, f"team{processes}", train={"batch_parts": processes})
    assert_alike(found, alone)
    assert {result.processes for _, result in found.values()} == {processes}


@pytest.mark.slow
def test_with_batch_norm_the_parts_settle_the_weights_and_the_processes_do_not(folder, monkeypatch):
    rows = {
        "normed": {
            "models": ["mine.py:normed"],
            "defenses": ["pgd:steps=2", "trades:steps=2", "ibp", "rnn-adv:steps=1"],
        }
    }
    whole, halved = (models_of(folder, f"normed{parts}", rows, {"batch_parts": parts}) for parts in (1, 2))
    monkeypatch.chdir(folder)
    with helped_on(["cpu"] * 2):  # The third process has no part of its own.
        assert_alike(models_of(folder, "normed team", rows, {"batch_parts": 2}), halved)
    with pytest.raises(AssertionError):
        assert_alike(whole, halved)


@pytest.mark.slow
def test_a_team_finds_the_same_on_held_out_images_and_outlasts_a_check_that_fails_in_a_helper(
    folder, monkeypatch
):
    def result(name, model, **train):
        rows = {"one": {"models": [f"mine.py:{model}"], "defenses": ["pgd:steps=1,mode=eval"]}}
        ((_, found),) = models_of(folder, name, rows, train).values()
        return found

    checked = {"held_out": 101, "check": "thorough", "average": 0.5, "epoch_images": 320}
    expected = result("checked", "random", **checked)
    monkeypatch.chdir(folder)
    with helped_on(["cpu"]):
        failing = result("unchecked", "unchecked", held_out=20)
        found = result("checked team", "random", **checked, batch_parts=3)
    assert [epoch.clean for epoch in failing.epochs] == [None, None]
    assert any("another process" in warning.message for warning in failing.warnings)
    assert 0 < expected.epochs[-1].robust < expected.epochs[-1].clean < 1
    for one, other in zip(found.epochs, expected.epochs, strict=True):
        assert (one.clean, one.robust) == (other.clean, other.robust)
    assert found.held_out_loss == pytest.approx(expected.held_out_loss, rel=1e-4)
    assert (found.processes, found.warnings) == (2, expected.warnings)


def test_the_key_has_the_processes_only_where_they_may_matter(folder, monkeypatch):
    monkeypatch.chdir(folder)

    def keys(model, processes, run=None, defense="pgd"):
        Path("grid.toml").write_text(
            f'dataset = "digits"\neps = 0.1\nmodels = ["mine.py:{model}"]\nprocesses = {processes}\n'
            f'defenses = ["{defense}"]'
        )
        plan = make_plan(load_grid("grid.toml"), (), None, run=run)
        return plan.tables[0].rows[0].runs[0].model, plan

    assert keys("plain", 1)[0] == keys("plain", 4)[0]
    assert keys("plain", 1, defense="mine.py:noisy")[0] != keys("plain", 4, defense="mine.py:noisy")[0]
    (key, plan), run = keys("normed", 2), RunFolder(folder / "begun")
    assert len({key, keys("normed", 1)[0], keys("normed", 4)[0]}) == 3
    store_specs(run, plan)
    run.stage(key).checkpoint_file.touch()
    assert keys("normed", 1, run)[0] == keys("normed", 4, run)[0] == key
    assert keys("normed", 4, run)[1].processes == {key: 2}
    assert "train.batch_parts=4" in next(iter(keys("normed", 4, run)[1].advice))


class Greedy(nn.Sequential):
    def forward(self, x):
        if len(x) > 10 and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("CUDA out of memory.")
        return super().forward(x)


@pytest.mark.parametrize("epoch_images", [64, 640], ids=["without a rehearsal", "with one"])
def test_a_batch_that_does_not_fit_is_cut_and_the_record_says_so(tmp_path, epoch_images):
    keys = {f"train.{key}": value for key, value in (SHORT | {"epoch_images": epoch_images}).items()}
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
        trained(tmp_path, sharing=Sharing(finer=2), progress=stop)
    result = trained(tmp_path)[1]
    assert result.batch_parts == 2 and "training-split-batches" in [one.code for one in result.warnings]


def test_a_draw_among_as_many_choices_as_a_part_has_images_is_left_alone():
    with WholeDraws(torch.device("cpu")).of(range(4, 8), 8, is_last=True):
        drawn = torch.multinomial(torch.ones(4), 50, replacement=True)
    assert len(drawn) == 50 and drawn.max() < 4


@pytest.mark.slow
def test_a_helper_with_a_bad_device_is_left_out():
    said = []
    with helped_on(["cuda:99", "cpu"], said.append):
        assert current_team().size == 2
    assert len(said) == 1 and "cuda:99 is left out" in said[0]


@pytest.mark.slow
def test_an_error_in_a_helper_alone_fails_the_stage_once_with_its_message(folder):
    words = [word.replace("pgd:steps=3", "mine.py:faulty") for word in command("faulty", "--set=processes=2")]
    done = subprocess.run(words, cwd=folder, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and "a damaged image" in done.stderr and "Trying again" not in done.stderr


def test_synchronised_layers_share_the_originals_tensors_and_give_way_afterwards():
    model, plain, x = small_network(), small_network(), torch.rand(8, 1, 8, 8)
    with synchronising(model)():
        assert isinstance(model[1], nn.SyncBatchNorm)
        torch.testing.assert_close(model(x), plain(x))
    assert type(model[1]) is nn.BatchNorm2d
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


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
    os.kill((team := descendants(scheduler))[victim], signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, team)), seconds=20)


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
    store, _ = open_meeting(1, on_one_machine=True)
    with joined(0, 1, store):
        for device in ("cuda", "cpu"):
            torch.distributed.all_reduce(ones := torch.ones(3, device=device))
            assert ones.tolist() == [1, 1, 1]
