"""The gate, what a stored result depends on, and commands that share a folder."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from robustbench_nas.core.threat import ThreatModel
from tests.attacks.linear import best_margins, linear_problem
from tests.command import rbnas

NET = """
import json, os, torch
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 3))

class Constant(nn.Sequential):
    def forward(self, x):
        return 0 * super().forward(x) + torch.tensor([1.0, 0, 0])

def constant():
    return Constant(*build())

class Tilted(nn.Sequential):
    def forward(self, x):
        return super().forward(x) + torch.tensor([self.tilt(), 0, 0])

def from_file():
    model, tilt = Tilted(*build()), json.load(open("tilt.json"))
    model.tilt = lambda: tilt
    return model

def from_variable():
    model = Tilted(*build())
    model.tilt = lambda: float(os.environ.get("TILT", 0))
    return model
"""
ATTACK = """
import torch

def pushed(model, x, y, threat, generator, *, share: float = 1.0):
    x.requires_grad_()
    (gradient,) = torch.autograd.grad(torch.nn.functional.cross_entropy(model(x), y), x)
    return threat.project(x.detach() + share * float(open("step.txt").read()) * gradient.sign(), x.detach())
"""
EPS = 0.04


@pytest.fixture(autouse=True)
def exact(tmp_path, monkeypatch):
    """The linear model's true robust accuracy."""
    monkeypatch.chdir(tmp_path)
    model, x, _ = linear_problem(3, count=40)
    x = (255 * x).round() / 255
    y = model(x).argmax(1)
    Path("net.py").write_text(NET)
    Path("mine.py").write_text(ATTACK)
    torch.save(model.state_dict(), "a.pth")
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    return float((best_margins(model, x, y, ThreatModel.parse(EPS)) <= 0).float().mean())


def arguments(model, *flags):
    return [
        "evaluate",
        f"net.py:{model}",
        "--dataset",
        "data.npz",
        "--weights",
        "a.pth",
        "--eps",
        EPS,
        *flags,
    ]


def stored(model, *flags):
    ended = rbnas(*arguments(model, "--out", "run", "--workers", 1, "--json", *flags))
    assert ended.code == 0, ended.err
    return json.loads(ended.out)


def stages():
    return {path.name for path in Path("run/stages").iterdir()}


def rows(folder="run"):
    return json.loads(rbnas("leaderboard", folder, "--json").out)["leaderboard"][0]["rows"]


@pytest.mark.parametrize(
    ("model", "attack", "bar", "code"),
    [
        ("build", "pgd", "1%", 0),
        ("build", "pgd", "99%", 3),
        ("constant", "pgd", "1%", 4),
        ("build", "bim:steps=1,step=0.001", "1%", 4),
    ],
)
def test_only_a_reliable_figure_passes_the_gate(model, attack, bar, code):
    assert rbnas(*arguments(model, "--attack", attack, "--fail-under", bar)).code == code


def test_an_unreliable_row_has_no_rank():
    for model in ("constant", "build"):
        stored(model, "--attack", "pgd", "--label", model)
    sound, constant = rows()
    assert (sound["network"], sound["rank_range"], sound["unreliable"]) == ("build", [1, 1], [])
    assert constant["rank_range"] is None and "near-chance" in constant["unreliable"]


@pytest.mark.parametrize("model", ["from_file", "from_variable"])
@pytest.mark.slow
def test_a_result_belongs_to_what_its_model_read(model, monkeypatch):
    def clean_accuracy(tilt):
        Path("tilt.json").write_text(str(tilt))
        monkeypatch.setenv("TILT", str(tilt))
        return stored(model, "--attack", "fgsm")["clean_accuracy"]

    assert clean_accuracy(0) == 1
    assert clean_accuracy(1000) == pytest.approx((np.load("data.npz")["y"] == 0).mean())
    before = stages()
    assert clean_accuracy(0) == 1
    assert stages() == before


def test_a_result_belongs_to_the_file_that_its_attack_opened():
    def robust(step):
        Path("step.txt").write_text(str(step))
        return stored("build", "--attack", "mine.py:pushed")["robust_accuracy"]

    assert robust(0) == 1
    assert robust(EPS) < 0.9


def test_an_option_at_its_default_is_the_same_stage():
    Path("step.txt").write_text(str(EPS))
    stored("build", "--attack", "mine.py:pushed")
    before = stages()
    stored("build", "--attack", "mine.py:pushed:share=1.0")
    assert stages() == before


def test_a_weaker_rerun_does_not_raise_the_worst_case_nor_does_cleaning():
    Path("step.txt").write_text(str(EPS))
    strong = stored("build", "--attack", "mine.py:pushed")["robust_accuracy"]
    Path("step.txt").write_text("0")
    assert stored("build", "--attack", "mine.py:pushed")["attack_accuracy"] == {"mine.py:pushed": 1}
    assert rbnas("clean", "run", "--yes").code == 0
    (row,) = rows()
    assert row["worst_case"]["mean"] == pytest.approx(strong)
    assert "earlier-attacks" in [warning["code"] for warning in row["warnings"]]


def test_a_report_replaces_a_report_but_not_the_users_page():
    stored("build", "--attack", "fgsm")
    assert [rbnas("report", "run", "--out", "new").code for _ in range(2)] == [0, 0]
    Path("index.html").write_text("mine")
    assert rbnas("report", "run", "--out", ".").code == 2
    assert Path("index.html").read_text() == "mine"


AT_ONCE = """
import os, sys, time
from tests.command import rbnas

def started(*arguments):
    if not (child := os.fork()):
        os._exit(rbnas(*arguments).code)
    return child

rbnas(*sys.argv[2:], "--weights", "a.pth", "--out", "warm-up")
for folder in (f"run{number}" for number in range(int(sys.argv[1]))):
    flags = [*sys.argv[2:], "--out", folder]
    waiting = [started(*flags, "--label", f"row{n}", "--weights", f"{n}.pth") for n in range(8)]
    while waiting:
        rbnas("clean", folder, "--yes")
        time.sleep(0.1)
        for child in waiting[:]:
            ended, status = os.waitpid(child, os.WNOHANG)
            assert status == 0
            waiting = [other for other in waiting if other != ended]
"""


@pytest.mark.slow
def test_eight_evaluations_at_once_beside_cleaning_lose_nothing(exact):
    """They are forked after a warm-up, so that they really start together. RBNAS_REPEATS repeats that."""
    for number in range(8):
        torch.save({name: 2**number * value for name, value in torch.load("a.pth").items()}, f"{number}.pth")
    flags = ["evaluate", "net.py:build", "--dataset", "data.npz", "--eps", EPS, "--workers", 1]
    repeats = int(os.environ.get("RBNAS_REPEATS", 1))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "OMP_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", AT_ONCE, *map(str, [repeats, *flags])], check=True, env=environment)
    for folder in (f"run{number}" for number in range(repeats)):
        assert rbnas("clean", folder, "--yes").code == 0
        assert sorted(row["network"] for row in rows(folder)) == [f"row{number}" for number in range(8)]
        assert [row["worst_case"]["mean"] for row in rows(folder)] == pytest.approx([exact] * 8)
        assert (
            len(json.loads(Path(folder, "report/leaderboard.json").read_text())["leaderboard"][0]["rows"])
            == 8
        )
