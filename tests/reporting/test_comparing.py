"""Measured rows beside published ones, and the tables of classes and of a search's effects."""

import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import robustbench_nas as rb
from robustbench_nas.core.manifest import ImageSet
from robustbench_nas.core.records import Failure
from robustbench_nas.core.results import Epoch, ModelResult, Trial
from robustbench_nas.core.robustbench import placing
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.store.arrays import write_arrays
from robustbench_nas.strategies.effects import estimate_effects
from tests.command import TINY_GRID, rbnas
from tests.reporting.runs import FakeRun, span

OFFICIAL, EPS = ImageSet(leaderboard="cifar10", is_official=True), ThreatModel.parse("8/255")
QUOTED = """
source = "Someone's paper"
[[rows]]
dataset = "digits"
threat = { norm = "linf", eps = "8/255" }
network = "Theirs"
clean = 90
attacks = { FGSM = 61.5, "PGD-50" = 55.25 }
"""


def test_a_place_is_firm_only_for_autoattack_on_the_official_images_at_the_official_eps():
    def place(images=OFFICIAL, threat=EPS, is_standard=True):
        return placing(images, threat, 0.7371, (0.70, 0.76), is_standard=is_standard)

    # Bartoldson et al. lead with 73.71%.
    assert (str(place()), place().rivals) == ("1", 99)
    some = OFFICIAL.model_copy(update={"is_official": False})
    for estimate in (place(is_standard=False), place(some), place(threat=ThreatModel.parse(0.031))):
        assert estimate.is_estimate and estimate.places[0] == 1 < estimate.places[1]
    assert (
        place(ImageSet())
        is place(threat=ThreatModel.parse("4/255"))
        is place(threat=ThreatModel.parse("8/255", "l2"))
        is None
    )


@given(st.floats(0, 1), st.floats(0, 1))
def test_a_higher_accuracy_never_has_a_worse_place(one, other):
    best, worst = placing(OFFICIAL, EPS, one, tuple(sorted((one, other))), is_standard=False).places
    assert 1 <= best <= placing(OFFICIAL, EPS, one, (0, 1), is_standard=True).places[0] <= worst <= 100


def test_the_leaderboard_shows_the_place_and_credits_its_source(tmp_path):
    run = FakeRun(tmp_path)
    standard = run.outcome(span(45), "suite").model_copy(update={"attack": "autoattack"})
    run.table(
        *(
            run.row(name, {"A": outcome}, dataset="cifar10", eps=8 / 255)
            for name, outcome in (("a", standard), ("b", run.outcome(span(40), "suite")), ("c", span(35)))
        )
    )
    run.test_sets = {"all": OFFICIAL}
    firm, estimated, weakly_attacked = (row.robustbench for row in run.report().leaderboard[0].rows)
    assert estimated.is_estimate and not firm.is_estimate and weakly_attacked is None
    assert all(
        text in run.files()["leaderboard.md"] for text in ("about ", "Croce et al. 2021", "2025-03-31")
    )


def test_a_users_published_rows_are_kept_in_the_run_and_none_of_their_figures_is_dropped(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    Path("theirs.toml").write_text(QUOTED, encoding="utf-8-sig")
    table = {"published": "theirs.toml", "latex_caption": r"At $\epsilon = 0.1$"}
    grid = {
        "dataset": "digits",
        "eps": 0.1,
        "models": ["lenet:width=0.1"],
        "ranking_attack": "fgsm",
        "seeds": 2,
    }
    rb.bench(
        grid | {"tables": {"t": table}, "train": {"epochs": 1, "epoch_images": 32}},
        out="run",
        workers=1,
        progress=False,
    )
    Path("theirs.toml").unlink()
    assert rbnas("report", "run").code == 0
    latex = Path("run/report/t.tex").read_text()
    assert (
        r"Theirs & - & 90.0 & 61.5 & 55.25 & - & - & - \\" in latex
        and r"\caption{At $\epsilon = 0.1$}" in latex
    )
    assert "Search" not in latex and "0.000" not in latex
    assert (
        "55.25" in Path("run/report/t.csv").read_text()
        and "Theirs" not in Path("run/report/leaderboard.md").read_text()
    )


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        (QUOTED.replace("90", "0.9").replace("61.5", "0.6").replace("55.25", "0.5"), "in percent"),
        (QUOTED.replace('network = "Theirs"', ""), "at row 1 network: Field required"),
        (QUOTED + '[[rows]]\ndataset = "d"\nnetwork = "n"\nclean = 0.85', "row 2 of theirs.toml in percent"),
        (QUOTED + '[[rows]]\ndataset = "d"\nnetwork = "n"\nattacks = {AA = 5, aa = 6}', "name of its own"),
        (QUOTED.replace("61.5", "61,5"), "not valid TOML"),
        (QUOTED.replace("8/255", "8"), "Did you mean 8/255"),
    ],
)
def test_a_faulty_file_of_published_rows_is_refused_with_its_cause(tmp_path, text, hint):
    (tmp_path / "theirs.toml").write_text(text)
    (tmp_path / "grid.toml").write_text(f'tables.t.published = "theirs.toml"\n{TINY_GRID}')
    with pytest.raises(rb.InputError, match=hint):
        load_grid(str(tmp_path / "grid.toml"))


def test_unequal_classes_get_balanced_accuracy_and_go_by_their_names(tmp_path):
    run = FakeRun(tmp_path, images=10)
    run.table(row := run.row("net", {"A": span(8)}))
    run.test_sets = {"all": ImageSet(class_names=("cat", "Balanced"), is_unequal=True)}
    for key in (row.runs[0].clean, row.runs[0].attacks["A"]):
        write_arrays(
            run.folder.stage(key).per_image_file,
            dict.fromkeys(("label", "predicted"), np.array([0] * 8 + [1] * 2)),
        )
    report = run.report()
    assert (report.tables[0].rows[0].worst_case.mean, report.tables[0].rows[0].balanced_worst_case.mean) == (
        0.8,
        0.5,
    )
    assert {title: value.mean for title, value in report.details[0].rows[0].values.items()} == {
        "Worst class": 0,
        "Balanced": 0.5,
        "cat": 1,
        "Balanced (1)": 0,
    }
    assert "Balanced worst" in run.files()["main.md"]


@pytest.mark.figures
def test_each_table_has_a_figure_of_all_its_trainings_and_of_failed_ones(tmp_path):
    run = FakeRun(tmp_path)
    trained = ModelResult(parameters=1, epochs=[Epoch(loss=1, clean=None, robust=None, logged={"mine": 2})])
    run.table(
        failed := run.row("baseline", {"model": Failure(cause="error", message="At chance."), "clean": None})
    )
    run.folder.stage(failed.runs[0].model).path.joinpath("curves.csv").write_text(
        "epoch,lr,loss,clean,robust\n1,0.1,2.3,0.1,\n"
    )
    run.table(
        *(run.row(f"net{number}", {"model": trained, "A": span(50)}) for number in range(12)), name="tune"
    )
    run.files()
    main, tune = (
        (tmp_path / f"report/figures/training-{name}-1.svg").read_text() for name in ("main", "tune")
    )
    assert (
        "baseline + pgd (failed)" in main
        and all(f"net{number} + pgd" in tune for number in range(12))
        and "mine" in tune
    )


def test_the_intervals_of_effects_hold_the_truth_despite_a_trend():
    covered, clear = [], []
    for seed in range(20):
        draw = np.random.default_rng(seed)
        ops, widths = (
            values - values.mean() for values in (draw.normal(0, 0.01, 5), draw.normal(0, 0.02, 3))
        )
        choices = np.column_stack([draw.integers(5, size=(60, 4)), draw.integers(3, size=60)])
        rewards = (
            0.5
            + ops[choices[:, :4]].sum(1)
            + widths[choices[:, 4]]
            + draw.normal(0, 0.01, 60)
            - 0.2 * np.exp(-np.arange(60) / 15)
        )
        trials = [
            Trial(choice=choice, reward=reward)
            for choice, reward in zip(choices.tolist(), rewards, strict=True)
        ]
        truth = dict(zip("abcdexyz", [*ops, *widths], strict=True))
        for effect in estimate_effects([*[("op", "abcde")] * 4, ("width", "xyz")], trials):
            covered.append(abs(effect.mean - truth[effect.option]) < 1.96 * effect.sd)
            clear.append(abs(effect.mean) > 1.96 * effect.sd)
    assert len(covered) == 160 and np.mean(covered) > 0.9 and np.mean(clear) > 0.4


@pytest.mark.figures
def test_a_search_shows_what_it_found_and_names_an_installed_op_that_it_lacks(tmp_path, install_plugin):
    install_plugin("one_op", "from robustbench_nas.ops.basic import skip", ops={"mine": "skip"})
    keys = [
        "cells=1",
        "nodes=2",
        "reductions=[]",
        "channels=2",
        "epoch_images=32",
        "trials=12",
        "held_out=100",
    ]
    words = [
        "search",
        "--dataset",
        "digits",
        "--eps",
        "0.1",
        "--strategy",
        "random",
        "--out",
        tmp_path,
        *(f"--set=search.{key}" for key in ("space=edges", *keys)),
    ]
    assert "To add one, set search.more_ops=mine" in rbnas(*words, "--dry-run").out
    result = rbnas(*words, "--set=search.more_ops=mine")
    assert "Cell 1: " in result.err and "more_ops=mine" not in result.err
    assert len(json.loads(Path(result.out.strip()).with_name("spec.json").read_text())["ops"]) == 10
    assert "op: mine" in rbnas("report", tmp_path).out and (tmp_path / "report/figures/cells-1.svg").exists()
