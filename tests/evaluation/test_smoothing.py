"""The smoothed classifier of a linear model of two classes is that model, so its radii are known exactly."""

import csv
import json

import numpy as np
import pytest
import torch
from scipy.stats import norm
from torch import nn

import robustbench_nas as rb
from benchmarks.smoothing import by_cohen, tallies_of
from robustbench_nas.core.smoothing import LOOKS, VOTING_LOOKS, Smoothing
from tests.command import rbnas

SIGMA, EPS = 0.05, 0.1
SMOOTHED = {"norm": "l2", "eps": EPS, "sigma": SIGMA}


def at_distances(*distances):
    """A linear model, and grey images of the class 1 at these signed distances from its boundary."""
    direction = nn.functional.normalize(torch.tensor([1.0, -2.0, 0.5, 1.0]), dim=0)
    layer = nn.Linear(4, 2).requires_grad_(False)
    layer.weight.copy_(torch.stack([-direction, direction]) * 10)
    layer.bias.copy_(-0.5 * layer.weight.sum(1))
    x = 0.5 + torch.tensor(distances)[:, None] * direction
    return nn.Sequential(nn.Flatten(), layer), x.view(-1, 1, 2, 2), torch.ones(len(x), dtype=torch.long)


def counting(model):
    counts = []
    model.register_forward_pre_hook(lambda _, inputs: counts.append(len(inputs[0])))
    return counts


@pytest.mark.parametrize("attack", ["pgd", "cascade"])
def test_the_bracket_of_a_linear_model_closes_on_its_distances(attack):
    distances = torch.tensor([-0.1, -0.01, 0.01, 0.05, 0.09, 0.096, 0.104, 0.11, 0.15, 0.3])
    result = rb.evaluate(*at_distances(*distances.tolist()), attacks=attack, **SMOOTHED)
    assert result.clean_accuracy == 0.8
    assert result.certified.tolist() == result.robust.tolist() == (distances > EPS).tolist()
    found, exact = result.per_image["certify"], distances.clamp_min(0)
    assert (found["radius"] <= exact).all()
    assert (exact <= found["largest_radius"]).all()
    assert "random-model" not in {warning.code for warning in result.warnings}


def test_the_curve_brackets_the_true_one_and_says_what_is_undecided():
    distances = torch.linspace(-0.03, 0.2, 20)
    curve = rb.evaluate(*at_distances(*distances.tolist()), attacks="fgsm", **SMOOTHED).measurements[
        "certify"
    ]
    for radius in (0, 0.05, 0.1, 0.15):
        proved, undecided = (curve[f"Radius {radius}, {title}"] for title in ("Proved", "Undecided"))
        assert proved <= int((distances > radius).sum()) / 20 <= proved + undecided + 1e-9
    assert curve["Radius 0.15, Proved"] == 0 < curve["Radius 0.15, Undecided"]


def test_no_image_near_the_edge_is_both_certified_and_broken():
    distances = EPS + SIGMA * torch.linspace(-0.06, 0.06, 25)
    result = rb.evaluate(*at_distances(*distances.tolist()), attacks="pgd:steps=5", **SMOOTHED)
    is_robust = distances > EPS
    assert result.robust[is_robust].all()
    assert is_robust[result.certified].all()
    assert 0 < result.certified_accuracy < result.robust_accuracy < 1


def test_a_tie_is_neither_correct_nor_certified():
    result = rb.evaluate(*at_distances(0.0, 1e-6, 0.2), attacks="fgsm", norm="l2", eps=0, sigma=SIGMA)
    assert result.broken_by == ["clean", "clean", None]
    assert result.certified.tolist() == [False, False, True]


def test_an_images_certificate_depends_on_neither_its_batch_nor_its_place():
    model, x, y = at_distances(0.02, 0.09, 0.12, 0.2)

    def radii(rows, **options):
        result = rb.evaluate(model, x[rows], y[rows], attacks="fgsm", **SMOOTHED, **options)
        return result.per_image["certify"]["radius"].tolist()

    usual = radii([0, 1, 2, 3])
    assert radii([3, 2, 1], batch_size=37) == usual[:0:-1]
    assert radii([0, 1, 2, 3], seed=1) != usual


def test_clear_images_stop_early_in_both_directions_and_the_noise_is_not_clipped():
    model, x, y = at_distances(-0.2, 0.01, 0.3)
    counts, seen = counting(model), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    state = torch.get_rng_state()
    assert rb.certify(model, x, y, **SMOOTHED).tolist() == [False, False, True]
    assert sum(counts) < 700
    assert torch.equal(state, torch.get_rng_state())
    seen.clear()
    rb.certify(model, torch.ones(1, 1, 2, 2), y[:1], norm="l2", eps=1, sigma=2)
    assert float(seen[-1].std()) == pytest.approx(2, rel=0.2)


def test_false_certificates_stay_below_alpha_over_all_looks_and_radii():
    """Each true radius is just the one that is asked for, which is the worst case."""
    smoothing, random = Smoothing(sigma=1, confidence=0.9), np.random.default_rng(0)
    for radius in (0, 1, 2, 3):
        chances = [norm.cdf(radius), norm.sf(radius)]
        found = [smoothing.certificate(tallies_of(chances, LOOKS, random), 0, radius) for _ in range(1000)]
        assert 0 < np.mean([one.proved for one in found]) < 0.1
        assert np.mean([one.radius > radius for one in found]) < 0.1
        assert np.mean([one.largest_radius < radius for one in found]) < 0.1


@pytest.mark.parametrize("classes", [2, 50])
def test_luck_decides_a_tie_less_often_than_alpha(classes):
    smoothing, random = Smoothing(sigma=1, confidence=0.9), np.random.default_rng(0)
    chances = [1 / classes] * classes
    found = [smoothing.verdict(tallies_of(chances, VOTING_LOOKS, random), 0)[0] for _ in range(400)]
    assert max(found.count(True), found.count(False)) < 40


def test_it_proves_as_much_as_cohens_procedure_with_far_fewer_copies():
    smoothing, random = Smoothing(sigma=1), np.random.default_rng(0)
    chances = norm.cdf(random.normal(1.7, 2, 3000))
    ours = [smoothing.certificate(tallies_of([p, 1 - p], LOOKS, random), 0, 2) for p in chances]
    theirs = [by_cohen([p, 1 - p], 0, random) > 2 for p in chances]
    assert np.mean([one.proved for one in ours]) == pytest.approx(np.mean(theirs), abs=0.005)
    assert np.mean([one.copies for one in ours]) < 100_000 / 25


class Unboundable(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return torch.from_numpy(self.model(x).detach().numpy())


def test_a_model_that_bounds_refuse_is_certified():
    model, x, y = at_distances(0.05, 0.2)
    with pytest.raises(rb.InputError):
        rb.certify(Unboundable(model), x, y, norm="l2", eps=EPS)
    assert rb.certify(Unboundable(model), x, y, **SMOOTHED).tolist() == [False, True]


def test_copies_that_influence_each_other_prove_nothing():
    model, x, y = at_distances(0.05, 0.1, 0.2, 0.3)
    with pytest.raises(rb.InputError, match="depend on its batch"):
        rb.certify(nn.Sequential(nn.BatchNorm2d(1, track_running_stats=False), model), x, y, **SMOOTHED)


def test_nan_votes_for_no_class():
    model, x, _ = at_distances(0.2, 0.3)
    model[1].bias.fill_(torch.nan)
    result = rb.evaluate(model, x, torch.tensor([0, 1]), attacks="fgsm", **SMOOTHED)
    assert result.clean_accuracy == result.certified_accuracy == 0
    assert "nan-logits" in {warning.code for warning in result.warnings}


def test_a_radius_beyond_reach_costs_one_look_and_warns():
    model, x, y = at_distances(0.4, 0.45)
    counts = counting(model)
    with pytest.warns(UserWarning, match="no radius over 0.19"):
        assert not rb.certify(model, x, y, norm="l2", eps=0.3, sigma=SIGMA).any()
    assert sum(counts) < 100


@pytest.mark.parametrize("call", [rb.certify, rb.evaluate])
@pytest.mark.parametrize(
    "wrong",
    [{"norm": "linf"}, {"norm": "l1"}, *({"sigma": one} for one in (0, -1, "x", True, np.nan, np.inf))],
)
def test_another_norm_or_a_bad_sigma_is_refused_before_any_work(call, wrong):
    model, x, y = at_distances(0.1, 0.2)
    counts = counting(model)
    with pytest.raises(rb.InputError, match="sigma"):
        call(model, x, y, **SMOOTHED | wrong)
    assert not counts


@pytest.mark.figures
@pytest.mark.slow
def test_a_run_folder_keeps_the_smoothed_model_apart_from_its_base(tmp_path):
    problem, common = at_distances(0.02, 0.08, 0.15, 0.3), {"attacks": "pgd", "out": tmp_path}
    rb.evaluate(*problem, eps=0.01, **common)
    rb.evaluate(*problem, norm="l2", eps=EPS, **common)
    stored = rb.evaluate(*problem, **SMOOTHED, **common)
    in_memory = rb.evaluate(*problem, **SMOOTHED, attacks="pgd")
    assert stored.certified.tolist() == stored.robust.tolist() == [False, False, True, True]
    assert stored.measurements == in_memory.measurements
    report = rb.load_report(tmp_path)
    rankings = json.loads(report.model_dump_json())["leaderboard"]
    assert [one["setting"]["threat"].get("smoothing") for one in rankings] == [
        None,
        None,
        {"sigma": SIGMA, "confidence": 0.999},
    ]
    assert [("certified" in row) for one in rankings for row in one["rows"]] == [False, False, True]
    assert {record.get("sigma") for record in report.records()} == {None, SIGMA}
    details = {table.name: table for table in report.details}
    assert ["smoothed" in row.section for row in details["norms"].rows] == [False]
    curve = details["certify"].rows[0].curve
    assert (curve.y[len(curve.y) * 9 // 10], curve.upper[0]) == (0.5, 1)
    assert all(low <= high for low, high in zip(curve.y, curve.upper, strict=True))
    folder = tmp_path / "report"
    with (folder / "leaderboard.csv").open() as file:
        assert [(row["sigma"], row["confidence"]) for row in csv.DictReader(file)][1:] == [
            ("", ""),
            ("0.05", "0.999"),
        ]
    for name in ("index.html", "leaderboard.md", "leaderboard.tex", "evaluation.md"):
        assert "smoothed with sigma 0.05 at 99.9" in (folder / name).read_text(encoding="utf-8"), name
    assert list(folder.rglob("certify-1.*"))


def test_the_command_takes_sigma(tmp_path):
    model, x, y = at_distances(0.02, 0.2, -0.2)
    y[2] = 0
    np.savez(tmp_path / "data.npz", x=x.numpy(), y=y.numpy())
    torch.save(model.state_dict(), tmp_path / "net.pth")
    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef net():\n    return nn.Sequential(nn.Flatten(), nn.Linear(4, 2))\n"
    )
    command = ["evaluate", f"{tmp_path}/net.py:net", "--weights", tmp_path / "net.pth", "--attack", "pgd"]
    command += ["--dataset", tmp_path / "data.npz", "--sigma", SIGMA]
    found = json.loads(rbnas(*command, "--eps", f"l2:{EPS}", "--json").out)
    assert found["smoothing"] == {"sigma": SIGMA, "confidence": 0.999}
    assert found["certified"] == found["robust"]
    assert sum(found["certified"]) == 2
    assert "smoothed with sigma 0.05 at 99.9% confidence" in rbnas(*command, "--eps", f"l2:{EPS}").out
    refused = rbnas(*command, "--eps", EPS)
    assert (refused.code, "for the norm l2" in refused.err) == (2, True)


def test_other_measurements_are_of_the_smoothed_classifier_too():
    def is_noisy(model, x, y, threat, generator):
        return (model(x) != model(x)).any(1)

    measure = [is_noisy, "distances"]
    result = rb.evaluate(*at_distances(0.02, 0.05), attacks="fgsm", measure=measure, **SMOOTHED)
    assert result.measurements["is_noisy"] == {"Mean": 1}
    found = result.per_image["distances"]["distance"]
    assert (found >= torch.tensor([0.02, 0.05])).all()
    assert (found < torch.tensor([0.04, 0.08])).all()
