"""Proofs as users meet them: from Python, the command and a grid, and in training."""

import json
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from torch import nn

import robustbench_nas as rb
from benchmarks.disguises import Disguised
from robustbench_nas.bounds.proving import Prover
from robustbench_nas.core.errors import BrokenProofError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.evaluation.measurements import certify
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.registry import available
from tests.attacks.linear import best_margins, linear_problem
from tests.command import rbnas

EPS = 0.04


@pytest.fixture(scope="module")
def problem():
    model, x, _ = linear_problem(3, count=80)
    y = model(x).argmax(1)
    return model, x, y, best_margins(model, x, y, ThreatModel.parse(EPS)) <= 0


@pytest.mark.parametrize("stored", [False, True])
def test_a_linear_model_has_a_closed_bracket(problem, tmp_path, stored):
    model, x, y, truth = problem
    result = rb.evaluate(
        nn.Sequential(model, nn.Softmax(1)), x, y, eps=EPS, certify=True, out=tmp_path if stored else None
    )
    assert result.certified.tolist() == result.robust.tolist() == truth.tolist()
    assert result.certified_accuracy == pytest.approx(result.robust_accuracy)


def test_in_l2_what_is_proved_survives_the_attack(problem):
    model, x, y, _ = problem
    proved, robust = (
        rb.certify(model, x, y, eps=0.2, norm="l2"),
        rb.evaluate(model, x, y, eps=0.2, norm="l2").robust,
    )
    assert 0 < 0.9 * robust.sum() <= proved.sum() < 80 and robust[proved].all()


def test_proved_images_are_attacked_too_and_one_that_breaks_stops_all(problem, monkeypatch, tmp_path):
    (model, x, y, truth), seen = problem, []
    rb.evaluate(model, x, y, eps=EPS, certify=True, attacks=lambda _, x, *rest: (seen.append(len(x)), x)[1])
    assert truth.any() and sum(seen) == len(x)
    monkeypatch.setattr(Prover, "by_intervals", lambda _, x, y: torch.ones_like(y, dtype=torch.bool))
    with pytest.raises(BrokenProofError):
        rb.certify(model, x, y, eps=EPS)
    # An attack that the proof's own check does not know of.
    monkeypatch.setattr(certify, "_survives", lambda _, graph, x, y, generator: y >= 0)
    for out in (None, tmp_path):
        with pytest.raises(BrokenProofError):
            rb.evaluate(model, x, y, eps=EPS, certify=True, attacks="pgd", out=out)
    (row,) = rb.load_report(tmp_path).leaderboard[0].rows
    assert row.certified.mean is None and "broken-proof" in [warning.code for warning in row.warnings]


def test_torchscript_is_bounded_too(problem):
    model, x, y, truth = problem
    assert rb.certify(torch.jit.script(model), x, y, eps=EPS).tolist() == truth.tolist()


@pytest.mark.parametrize(
    "name", ["lenet:width=0.25", "resnet:width=0.25", "fastnet:width=0.1", "interval-net"]
)
@pytest.mark.slow
def test_our_own_networks_are_bounded(name):
    model, x = rb.create_model(name, dataset="digits").eval(), torch.rand(2, 1, 8, 8)
    result = rb.evaluate(model, x, model(x).argmax(1), eps=1e-6, attacks="fgsm", certify=True)
    assert result.certified is not None


@pytest.mark.parametrize("op", available("ops"))
def test_every_op_of_a_cell_is_bounded_but_denoising(op):
    layer, x = create("ops", resolve("ops", op), 4, 2), torch.rand(2, 4, 6, 6)
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(4 * 3 * 3, 2)).eval()
    with pytest.raises(rb.InputError, match="no rule") if "denoise" in op else nullcontext():
        assert rb.certify(model, x, model(x).argmax(1), eps=1e-7).all()


def test_wide_bounds_are_given_up_after_a_few_images():
    layers = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.ReLU())]
    model, x = nn.Sequential(nn.Flatten(), *layers, nn.Linear(64, 2)), torch.rand(40, 1, 8, 8)
    with pytest.warns(UserWarning, match="hopeless-bounds"):
        assert not rb.certify(model, x, model(x).argmax(1), eps=0.5).any()


GRID = """
dataset = "digits"
eps = 0.05
test_images = 100
certify = true
models = ["interval-net:width=0.5"]
defenses = ["ibp", "mtl-ibp", "standard"]
attacks = ["pgd"]
ranking_attack = "pgd"
train.epochs = 10
tables.main.title = "By attack"
tables.cross.layout = "cross"
"""


@pytest.mark.slow
@pytest.mark.figures
def test_certified_training_proves_far_more_and_the_report_shows_the_brackets(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("grid.toml").write_text(GRID)
    assert rbnas("bench", "--grid", "grid.toml", "--out", "run", "--workers", 1).code == 0
    rows = json.loads(Path("run/report/leaderboard.json").read_text())["leaderboard"][0]["rows"]
    proved = {row["defense"]: row["certified"]["mean"] for row in rows}
    assert all(row["certified"]["mean"] <= row["worst_case"]["mean"] for row in rows)
    assert min(proved["ibp"], proved["mtl-ibp"]) > proved["standard"] + 0.15
    for file in ("leaderboard.md", "main.tex", "cross.csv"):
        assert "Proved" in Path("run/report", file).read_text(encoding="utf-8")
    assert f"/ {100 * proved['ibp']:.0f}" in Path("run/report/cross.md").read_text(encoding="utf-8")
    assert Path("run/report/figures/brackets-1.svg").exists()


def test_a_narrow_bracket_needs_no_warning_of_masked_gradients(problem):
    """The clamp stops every gradient, and the model is as robust as its attack says."""
    model, x, _, _ = problem
    masked, x = Disguised(model, lambda net, x: net((50 * (x - 0.5)).clamp(0, 1))), x.round()
    plain, proved = (
        rb.evaluate(masked, x, masked(x).argmax(1), eps=EPS, attacks="pgd", see_through=False, certify=flag)
        for flag in (False, True)
    )
    assert "zero-gradients" in plain.unreliable
    assert (proved.certified_accuracy, proved.unreliable, proved.warnings) == (1, [], [])


def test_a_search_can_go_by_the_certified_loss(tmp_path):
    keys = {
        "search.scorer": "certified:images=128",
        "search.trials": 4,
        "search.space": "residual:max_multiply_adds=2e4,stages=1",
    }
    rb.search(dataset="digits", eps=0.05, strategy="random", set=keys, out=tmp_path, progress=False)
    trials = [json.loads(file.read_text())["result"] for file in tmp_path.glob("stages/trial-*/result.json")]
    codes = [[warning["code"] for warning in trial["warnings"]] for trial in trials]
    assert any(trial["score"] for trial in trials)
    assert all("no-bounds" in own or trial["score"] < 0 for trial, own in zip(trials, codes, strict=True))
