"""What a report says that it found, of what cost, and by which method."""

import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch

import robustbench_nas as rb
from robustbench_nas.core.results import Epoch, ModelResult, ResultWarning
from robustbench_nas.core.uncertainty import Sample, effect_intervals
from robustbench_nas.data.built_in.digits import Digits
from robustbench_nas.reporting.findings import findings_of
from tests.reporting.runs import span


def said(run):
    return " ".join(map(str, findings_of(run.report())))


def test_the_leader_is_named_with_its_ties_and_its_lead(run):
    robust = {"c": 40, "a": 80, "b": 78}
    run.table(*(run.row(name, {"A": span(n)}, strategy=name * (name != "a")) for name, n in robust.items()))
    assert "The best searched network is b, clearly ahead of c, by 38.0 points." in said(run)
    assert (
        "a + pgd leads with 80.0% (71.1 to 86.7), in a tie with b + pgd, "
        "and clearly ahead of c + pgd, by 40.0 points."
    ) in said(run)


@pytest.mark.parametrize(("searches", "subject"), [(1, "searched network"), (3, "strategy")])
def test_only_several_searches_say_which_strategy_is_best(run, searches, subject):
    cells = {"ax": 80, "ay": 60, "bx": 50, "by": 30}
    rows = (
        run.row(name[0], *[{"A": span(count)}] * searches, defense=name[1], strategy=name[0])
        for name, count in cells.items()
    )
    run.table(*rows, layout="cross")
    assert f"The best {subject} on average is a, clearly ahead of b, by 30.0 points." in said(run)


@pytest.mark.parametrize(
    ("order", "verdict"),
    [
        ("ac", "a > c, holds."),
        ("abc", "is neither shown nor refuted: a ties with b."),
        ("cab", "does not hold here: a beats c by 40.0 points and b beats c by 38.0 points."),
        ("az", "cannot be checked"),
    ],
)
def test_an_expected_order_is_tested(run, order, verdict):
    robust = {"c": 40, "a": 80, "b": 78}
    run.table(*(run.row(name, {"A": span(n)}) for name, n in robust.items()), expected_order=tuple(order))
    assert verdict in said(run)


def test_mean_effects_leave_out_a_defense_that_a_network_lacks(run):
    cells = {"ax": 80, "ay": 60, "bx": 50, "by": 30, "bz": 99}
    rows = (run.row(name[0], {"A": span(count)}, defense=name[1]) for name, count in cells.items())
    run.table(*rows, layout="cross")
    standings = run.report().tables[0].measured[0].standings
    effects = {one.name: one.effect for one in (*standings.networks, *standings.defenses)}
    assert effects == pytest.approx({"a": 0.15, "b": -0.15, "x": 0.1, "y": -0.1})
    assert "The best defense on average is x, clearly ahead of y, by 20.0 points." in said(run)
    assert "Those averages leave out z" in said(run)
    assert re.search(r"Mean effect +\| +\+10\.0 \(±\d", run.files()["main.md"])


def test_a_finding_counts_the_attacks_of_every_table(run):
    run.table(*(run.row(name, {"PGD": span(count)}) for name, count in (("a", 80), ("b", 50), ("c", 30))))
    run.table(run.row("a", {"Strong": span(5)}), run.row("b", {"Strong": span(48)}), name="strong")
    assert "b + pgd leads with 48.0%" in said(run) and "a + pgd leads" not in said(run)
    assert "Some rows faced more attacks" in said(run)


def test_a_finding_tells_of_missing_seeds(run):
    run.table(run.row("a", {"A": span(80)}, {"A": None}), run.row("b", {"A": span(30)}, {"A": span(31)}))
    assert "Some seeds failed or are unfinished in 1 row" in said(run)


@pytest.mark.parametrize(
    ("code", "is_said"), [("training-check-fooled", True), ("training-unchecked", False)]
)
def test_a_finding_names_a_row_that_overfitted_catastrophically(run, code, is_said):
    model = ModelResult(parameters=1, warnings=[ResultWarning(code=code, message="So it went.")])
    run.table(run.row("a", {"A": span(80)}), run.row("b", {"A": span(3), "model": model}))
    assert ("Catastrophic overfitting struck b + pgd," in said(run)) == is_said


def test_an_effects_interval_covers_the_truth_as_often_as_it_says():
    stream, chances, covered = np.random.default_rng(0), np.array([0.5, 0.6, 0.7]), 0
    for _ in range(400):
        ease = stream.uniform(-0.25, 0.25, 200)
        flags = stream.random((3, 200)) < chances[:, None] + ease
        samples = [Sample([int("".join(map(str, row.astype(int))), 2)], 200) for row in flags]
        low, high = effect_intervals(samples)[2]
        covered += low <= 0.1 <= high
    assert 0.92 < covered / 400 < 0.98


def test_only_an_unreliable_row_is_loud_and_it_never_leads(run):
    def warned(count, code):
        return {"A": run.outcome(span(count), warnings=[ResultWarning(code=code, message=f"About {code}.")])}

    run.table(run.row("odd", warned(99, "near-chance")), run.row("fine", warned(50, "gradient-masking")))
    files = run.files()
    assert "fine + pgd keeps 50.0%" in said(run) and "Left out as unreliable: 1 row." in files["index.html"]
    assert files["index.html"].count("About gradient-masking.") == 1
    assert not re.search(r'class="alert">[^<]*gradient-masking', files["index.html"])
    assert "- **!a near-chance" in files["main.md"] and "- !b gradient-masking" in files["main.md"]


@pytest.mark.parametrize(("factor", "is_said"), [(2, False), (13, True)])
def test_a_table_says_when_its_rows_differ_much_in_size(run, factor, is_said):
    def row(name, size):
        model = ModelResult(parameters=1, multiply_adds=size, epochs=[Epoch(loss=1, clean=None, robust=None)])
        return run.row(name, {"A": span(random.Random(size).randrange(99)), "model": model})

    run.table(row("wide", factor * 10**6), row("cells", 10**6))
    for name in ("main.md", "leaderboard.md"):
        text = run.files()[name]
        assert ("wide + pgd has 13 times the multiply-adds of cells + pgd" in text) == is_said
        assert re.search(r" 1\.00 \| +1\.5 min", text)


@pytest.mark.figures
@pytest.mark.filterwarnings("ignore:training-")
@pytest.mark.slow
def test_a_real_run_has_its_method_its_sizes_and_examples(tmp_path):
    keys = {"dataset": "digits", "eps": 0.1, "models": ["wong-mnist"], "defenses": ["fgsm-rs", "pgd:steps=2"]}
    keys |= {"train": {"epochs": 2, "cutout": 2}, "ranking_attack": "pgd:steps=3", "test_images": 30}
    keys["attacks"] = ["bim:steps=2 (black-box)"]
    report = rb.bench(keys, out=tmp_path, workers=1, progress=False)
    by_hand = 4 * 4 * 16 * 16 + 2 * 2 * 32 * 16 * 16 + 128 * 100 + 100 * 10
    assert [row.multiply_adds.mean for row in report.tables[0].rows] == [by_hand] * 2
    shared, first, second, source, _ = (tmp_path / "report/text/method.md").read_text().split("\n- ")
    for words in ("first 30 test images", "1.15 times linf eps 0.1, which is 0.115", "2 epochs", "cutout=2"):
        assert words in shared
    assert "as a black-box attack" in shared and "from another seed" in source
    assert "defense was fgsm-rs" in first and "defense was pgd (steps=2" in second
    assert "0.115" in (tmp_path / "report/text/method.tex").read_text()
    assert (tmp_path / "report/figures/examples-1.svg").exists()
    files = [np.load(file) for file in tmp_path.glob("stages/*/examples.npz")]
    assert sum(len(found["rows"]) > 0 for found in files) >= 2
    for found in (found for found in files if len(found["rows"])):
        clean = Digits(Path()).load("test").batch(torch.from_numpy(found["rows"]), "cpu").numpy()
        assert np.abs(found["clean"] - clean).max() < 1e-3
        assert 0.05 < np.abs(found["adversarial"] - clean).max() < 0.101
