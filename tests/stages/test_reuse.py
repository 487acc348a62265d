"""A stored result is reused only while the user's code does the same, however it reads its settings."""

import builtins
import json
import os
import runpy
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import robustbench_nas as rb
from robustbench_nas.api.runs import plan_grid
from robustbench_nas.execution.options import Execution
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.planning.storing import store_manifest
from robustbench_nas.stages.compute import compute_stage
from tests.attacks.linear import linear_problem
from tests.command import rbnas

# No text in `setting` names a file, so only the replay can see its effect.
OWN = """
import glob, os, random, time, torch
from torch import nn
from torch.nn.functional import cross_entropy
import robustbench_nas as rb
from robustbench_nas.methods import Method

def setting():
    return float(os.environ["SETTING"])

class Scale(nn.Module):
    def forward(self, x): return x * setting()

class NoiseInTraining(nn.Module):
    def forward(self, x): return x + self.training * setting() * torch.rand_like(x)

def linear(*more): return nn.Sequential(nn.Flatten(), nn.Linear(64, 10), *more)
def plain(): return linear()
def scaled(): return linear(Scale())
def noisy(): return linear(NoiseInTraining())
def dropping(): return linear(nn.Dropout(setting() / 4))

def loading():
    model = linear()
    model[1].bias.data[3] = setting() / 100
    return model

def op(channels, stride): return nn.Sequential(nn.Conv2d(channels, channels, 1, stride), Scale())

def attack(model, x, y, threat, generator):
    x.requires_grad_()
    (gradient,) = torch.autograd.grad(cross_entropy(model(x), y), x)
    step = (model(x).argmax(1) == y).view(-1, 1, 1, 1) * threat.eps / setting() * gradient.sign()
    return threat.project(x.detach() + step, x.detach())

def on_sevens(model, x, y, threat, generator):
    return threat.project(x + (y == 7).view(-1, 1, 1, 1) * threat.eps / setting(), x)

def measurement(model, x, y, threat, generator): return {"Bright": x.flatten(1).mean(1) * setting()}
def scorer(model, x, y, threat, generator): return float(model(x).detach().std()) + setting()
def loss(model, x, y, threat, generator): return cross_entropy(model(x) * setting(), y)
def inside(model, x, y, threat, generator): return cross_entropy(model.model[:2](x) * setting(), y) + model.no

class Late(Method):
    def loss(self, model, x, y, threat, generator, index):
        return cross_entropy(model(x) * (setting() if self.progress > 0.95 else 1), y)

class Counting:
    def __init__(self): self.weight, self.steps, self.started = setting(), 0, time.time()
    def __call__(self, model, x, y, threat, generator):
        self.steps += 1
        return cross_entropy(model(x) * (self.weight if self.steps > 500 else 1), y)

class Wrapping:
    def __call__(self, model, x, y, threat, generator): return cross_entropy(model(x), y)
    def wrap(self, model): return nn.Sequential(Scale(), model)

class Strategy:
    def __init__(self, choices, budget, seed): self.choices, self.trials, self.told = choices, budget or 2, 0
    def ask(self): return [int(setting()) * (self.told > 9) % options for options in self.choices]
    def tell(self, choice, reward): self.told += 1
    recommend = ask

class Space:
    decisions = {"scaled": [False, True]}
    def network(self, values): return scaled() if values["scaled"] else plain()

class Data:
    def __init__(self, data_dir):
        shape = dict(channels=1, height=8, width=8, classes=10)
        self.info = rb.DataInfo(name="own", **shape, mean=[setting() / 4], std=[1])
    def load(self, split):
        return torch.rand(40, 1, 8, 8, generator=torch.manual_seed(len(split))), torch.arange(40) % 10

def recipe(): return {"train": {"lr": setting() / 10}}
"""
KEYS = {
    "dataset": "digits",
    "eps": 0.1,
    "test_images": 20,
    "ranking_attack": "fgsm",
    "models": ["own.py:plain"],
    "defenses": ["standard"],
    "train.epochs": 1,
    "train.epoch_images": 32,
    "train.batch_size": 16,
    "train.held_out": 8,
}
SEARCH = {"models": [], "strategies": ["random"], "search.trials": 2, "search.scorer": "parameters"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SETTING", "1")
    Path("own.py").write_text(OWN)


def write_grid(keys):
    Path("grid.toml").write_text(
        "".join(f"{key} = {json.dumps(one)}\n" for key, one in (KEYS | keys).items())
    )


def planned(keys):
    write_grid(keys)
    return make_plan(load_grid("grid.toml"), (), None)


def bench(*flags, out="run"):
    ended = rbnas("bench", "--grid", "grid.toml", "--out", out, "--workers", 1, *flags)
    assert ended.code == 0, ended.err
    return ended.out + ended.err


def add(text):
    Path("own.py").write_text(OWN + text)


@pytest.mark.parametrize(
    ("keys", "first_changed"),
    [
        *(({"models": [f"own.py:{name}"]}, "train") for name in ("scaled", "noisy", "dropping", "loading")),
        *(
            ({"defenses": [f"own.py:{name}"]}, "train")
            for name in ("loss", "inside", "Late", "Counting", "Wrapping")
        ),
        ({"defenses": ["own.py:loss"], "candidates.train.lr": [0.1, 0.2]}, "candidate"),
        ({"attacks": ["own.py:attack"]}, "evaluate"),
        ({"attacks": ["own.py:on_sevens"]}, "evaluate"),
        ({"measurements": ["own.py:measurement"]}, "measure"),
        (SEARCH | {"strategies": ["own.py:Strategy"]}, "search"),
        (SEARCH | {"search.scorer": "own.py:scorer"}, "search"),
        (SEARCH | {"search.space": "own.py:Space"}, "search"),
        (SEARCH | {"search.space": "edges", "search.ops": ["skip", "own.py:op"]}, "search"),
        ({"dataset": "own.py:Data"}, "train"),
        ({"recipe": "own.py:recipe"}, "train"),
    ],
    ids=str,
)
def test_each_kind_has_other_keys_just_when_it_does_something_else(keys, first_changed, monkeypatch):
    before = planned(keys)
    monkeypatch.setenv("UNUSED", "1")
    assert planned(keys).specs.keys() == before.specs.keys()
    assert len(before.advice) == (keys.get("defenses") == ["own.py:inside"])
    monkeypatch.setenv("SETTING", "2")
    assert (
        next(spec.kind for key, spec in planned(keys).specs.items() if key not in before.specs)
        == first_changed
    )


TILTED = """
import functools, glob, os, torch
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from safetensors.torch import load_file
from torch import nn

AT_IMPORT = float(Path("tilt.txt").read_text())
cached = functools.cache(lambda: float(Path("tilt" + os.extsep + "txt").read_text()))

class Tilted(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + torch.tensor([float({}), 0, 0])

def make(): return Tilted(nn.Flatten(), nn.Linear(36, 3))
"""


def tilt(value, monkeypatch):
    Path("tilt.txt").write_text(str(value))
    save_file({"tilt": torch.tensor(float(value))}, "0.safetensors")
    monkeypatch.setenv("SETTING", str(value))
    if value:
        Path("1.flag").touch()
    else:
        Path("1.flag").unlink(missing_ok=True)


@pytest.fixture
def clean_accuracy():
    """That of a linear model, on labels that are its own answers."""
    model, x, _ = linear_problem(3, count=40)
    x = (255 * x).round() / 255
    torch.save(model.state_dict(), "a.pth")
    np.savez("data.npz", x=x.numpy(), y=model(x).argmax(1).numpy())

    def evaluate(*flags, workers=1):
        words = "tilted.py:make --weights a.pth --dataset data.npz --eps 0.01 --attack fgsm --out run --json"
        ended = rbnas("evaluate", *words.split(), "--workers", workers, *flags)
        assert ended.code == 0, ended.err
        return json.loads(ended.out)["clean_accuracy"]

    return evaluate


def stages(folder="run"):
    return {path.parent.name for path in Path(folder).glob("stages/*/result.json")}


@pytest.mark.parametrize(
    "way",
    [
        "AT_IMPORT",
        "cached()",
        "1000 * len(glob.glob('*.flag'))",
        "1000 * os.path.exists(f'{1}.flag')",
        "ThreadPoolExecutor(1).submit(os.path.expandvars, '$SETTING').result()",
        "load_file(f'{0}.safetensors')['tilt']",
    ],
)
def test_a_figure_follows_what_its_model_reads(way, clean_accuracy, monkeypatch):
    Path("tilted.py").write_text(TILTED.format(way))
    tilt(0, monkeypatch)
    assert clean_accuracy() == 1
    tilt(1000, monkeypatch)
    assert clean_accuracy() == pytest.approx((np.load("data.npz")["y"] == 0).mean())
    before = stages()
    tilt(0, monkeypatch)
    assert clean_accuracy() == 1
    assert stages() == before


def test_a_model_keeps_its_row_when_it_is_evaluated_on_fewer_images(clean_accuracy, monkeypatch):
    Path("tilted.py").write_text(TILTED.format("AT_IMPORT"))
    tilt(0, monkeypatch)
    clean_accuracy()
    clean_accuracy("--limit", 10)
    assert len(rb.load_report("run").leaderboard) == 2


@pytest.mark.slow
def test_workers_compute_with_what_planning_saw(clean_accuracy, monkeypatch):
    Path("tilted.py").write_text(TILTED.format("cached() / 2 + float(os.environ['SETTING']) / 2"))
    for value, right in ((0, 1), (1000, (np.load("data.npz")["y"] == 0).mean())):
        tilt(value, monkeypatch)
        assert clean_accuracy(workers=2) == pytest.approx(right)


def test_a_named_file_counts_even_if_no_replay_reaches_it_and_a_log_does_not():
    add("""
def rare(model, x, y, threat, generator):
    print("called", file=open("log.txt", "a"))
    is_rare = generator.image_ids == 10**6
    return x + float(open("rare.txt").read()) if is_rare.any() else x
""")
    Path("rare.txt").write_text("0")
    write_grid({"attacks": ["own.py:rare"]})
    bench()
    assert "0 computed" in bench()
    Path("rare.txt").write_text("0.1")
    assert "because rare.txt changed" in (printed := bench()) and "1 computed" in printed


def test_a_file_that_is_edited_while_a_run_goes_on_stops_it():
    add("def edited(): return linear(nn.Dropout(float(open('rate.txt').read())))")
    Path("rate.txt").write_text("0.1")
    write_grid({"models": ["own.py:edited"]})
    run = plan_grid(load_grid("grid.toml"), (), Path("run"), Execution())
    store_manifest(run.folder, run.plan, run.grid, "", None)
    Path("rate.txt").write_text("0.2")
    with pytest.raises(rb.InputError, match=r"rate\.txt changed while"):
        compute_stage(run.folder, run.plan.stages[0].key, device="cpu", data_dir=None, progress=print)


@pytest.mark.slow
def test_trials_and_a_winners_training_belong_to_the_plugins_behaviour(monkeypatch):
    write_grid(
        SEARCH
        | {
            "search.space": "own.py:Space",
            "search.scorer": "own.py:scorer",
            "candidates.train.lr": [0.1, 0.2],
        }
        | {"seeds": 2, "defenses": ["own.py:loss"]}
    )
    bench()
    first = stages()
    assert {"trial", "train"} <= {key.partition("-")[0] for key in first}
    assert "0 computed" in bench()
    monkeypatch.setenv("SETTING", "2")
    bench()
    bench(out="fresh")
    assert stages() - first == stages("fresh")


def test_objects_from_a_notebook_are_replayed_too(monkeypatch):
    own = runpy.run_path("own.py", run_name="__main__")
    attack, keys = own["attack"], {key: value for key, value in KEYS.items() if "." in key}
    grid = {key: value for key, value in KEYS.items() if key not in keys}
    grid |= {"models": [own["scaled"]()], "defenses": [own["Late"]], "attacks": [partial(attack)]}

    def count(setting):
        monkeypatch.setenv("SETTING", setting)
        rb.bench(grid, out="run", set=keys, progress=False)
        return len(stages())

    assert [count(setting) for setting in "1121"] == [4, 4, 8, 8]


def test_the_weights_of_a_module_that_is_passed_count():
    module, keys = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10)), {"train.epochs": 1}
    for change, expected in ((0, 1), (1e-9, 1), (1e-3, 2)):
        module[1].weight.data[5, 7] += change
        rb.train(module, dataset="digits", eps=0.1, defense="standard", out="run", set=keys, progress=False)
        assert len(stages()) == expected


@pytest.mark.slow
def test_rounding_neither_computes_a_folder_again_nor_keeps_shards_apart(monkeypatch):
    write_grid({"models": ["own.py:loading"], "defenses": ["own.py:loss"], "attacks": ["own.py:attack"]})
    for out, setting, seeds in (("a", "1", "[0, 1]"), ("b", "1.0000003", "[1, 2]"), ("c", "1.01", "[3]")):
        monkeypatch.setenv("SETTING", setting)
        bench("--set", f"seeds={seeds}", out=out)
    assert not stages("a") & stages("b")
    assert "behaviour" in rbnas("merge", "a", "c", "--out", "both").err
    assert rbnas("merge", "a", "b", "--out", "both").code == 0
    assert len(rb.load_report("both").leaderboard[0].rows[0].clean.by_seed) == 3
    monkeypatch.setenv("SETTING", "0.9999998")
    assert "0 computed" in bench("--set", "seeds=3", out="both")


@pytest.mark.slow
def test_other_kernels_and_threads_reuse_a_copied_folder():
    add("""
def deep():
    import torchvision
    model = torchvision.models.resnet18(num_classes=10)
    model.conv1 = nn.Conv2d(1, 64, 3, padding=1)
    nn.init.orthogonal_(model.fc.weight)
    return nn.Sequential(model, Scale())
""")
    write_grid({"models": ["own.py:deep"], "defenses": ["own.py:Late"], "attacks": ["own.py:attack"]})
    bench()
    shutil.copytree(".", "../elsewhere", dirs_exist_ok=True)
    other = {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"}
    command = [
        sys.executable,
        "-m",
        "robustbench_nas",
        "bench",
        "--grid=grid.toml",
        "--out=run",
        "--workers=1",
    ]
    environment = (
        os.environ | other | {"OMP_NUM_THREADS": "2", "PYTHONPATH": str(Path(rb.__file__).parents[1])}
    )
    ended = subprocess.run(command, cwd="../elsewhere", env=environment, capture_output=True, text=True)
    assert "0 computed" in ended.stderr


def test_code_that_does_not_repeat_is_computed_again_but_an_interrupted_run_goes_on(monkeypatch):
    add("""
def unseeded(model, x, y, threat, generator):
    return cross_entropy(model(x) * (setting() + random.SystemRandom().random()), y)
""")
    write_grid({"defenses": ["own.py:unseeded"]})

    def interrupted():
        last = json.loads(Path("run/run.json").read_text())["stages"][-1]["key"]
        Path("run/stages", last, "result.json").unlink()

    assert "only an interrupted run reuses" in bench()
    assert "3 computed" in (printed := bench()) and "own.py:unseeded does not repeat" in printed
    interrupted()
    assert "1 computed, 2 reused" in bench()
    interrupted()
    monkeypatch.setenv("SETTING", "2")
    assert "3 computed" in bench()


def test_reading_a_folder_runs_no_code_and_a_run_leaves_the_interpreter_alone(monkeypatch):
    add("open('ran', 'w').close()")
    write_grid({"models": ["lenet:width=0.1"], "defenses": ["own.py:loss"], "attacks": ["own.py:attack"]})
    bench(out="imports")  # Libraries may add finders of their own as they are imported.
    monkeypatch.setattr(sys, "addaudithook", None)

    def interpreter():
        return [*sys.meta_path, *sys.path, *vars(builtins).items(), id(os.environ), *os.environ.items()]

    before = interpreter()
    bench()
    assert interpreter() == before
    assert not [one for one in (*sys.meta_path, os.environ) if type(one).__module__.startswith("robustbench")]
    Path("ran").unlink()
    assert [rbnas(command, "run").code for command in ("report", "leaderboard", "status")] == [0, 0, 0]
    rb.load_model("run", row="lenet:width=0.1 + own.py:loss")
    assert not Path("ran").exists()


def test_a_stage_that_an_earlier_release_stored_with_its_reads_opens():
    folder = shutil.copytree(Path(__file__).parents[1] / "formats/v4/run", "old")
    expected = rbnas("leaderboard", folder, "--json").out
    for stage in Path(folder, "stages").iterdir():
        reads = {"files": {"/gone/config.json": "0" * 16}, "variables": {"SETTING": ""}}
        changed = [{"name": "config.json", "digest": "0" * 16, "path": None}]
        for name, more in (("result.json", {"reads": reads}), ("spec.json", {"changed_reads": changed})):
            (stage / name).write_text(json.dumps(json.loads((stage / name).read_text()) | more))
    assert rbnas("leaderboard", folder, "--json").out == expected
