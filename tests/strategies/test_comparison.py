import csv
import json
from xml.etree import ElementTree

import numpy as np
import pytest
import typer
from scipy import stats
from typer.testing import CliRunner

from robustbench_nas.cli.compare import compare_strategies
from robustbench_nas.core.errors import InputError
from robustbench_nas.strategies.comparison.compare import compare
from robustbench_nas.strategies.comparison.problem import Instance, Problem
from robustbench_nas.strategies.comparison.results import paired_difference
from robustbench_nas.strategies.comparison.synthetic import SYNTHETIC

LADDER = Problem("ladder", (10,), lambda _: Instance.of_table(np.arange(10) / 10))


def invoke(*arguments):
    app = typer.Typer()
    app.command()(compare_strategies)
    return CliRunner().invoke(app, ["--seeds", "5", *map(str, arguments)], catch_exceptions=False)


def test_the_paired_test_is_scipys():
    first, second = np.random.default_rng(0).normal(size=(2, 12))
    ours, theirs = paired_difference(first, second), stats.ttest_rel(first, second)
    assert (ours.p_value, ours.low, ours.high) == pytest.approx(
        (theirs.pvalue, *theirs.confidence_interval())
    )


def test_random_searchs_regret_curve_is_the_closed_form():
    (result,) = compare([], [LADDER], budget=4, seeds=range(500), noise=0).problems
    # The best of n draws is below step k with chance (k / 10)^n.
    expected = [sum((step / 10) ** trials for step in range(1, 10)) / 10 for trials in range(1, 5)]
    assert [point.mean for point in result.curves["random"].values()] == pytest.approx(expected, abs=0.025)
    assert result.standings["random"].gain == pytest.approx(1 - expected[-1] / 0.45, abs=0.05)


def test_noise_misleads_the_strategy_but_not_the_score_and_is_paired():
    def run(noise):
        return compare(["random:repeats=2"], [LADDER], budget=100, seeds=range(20), noise=noise).overall

    exact, noisy = run(0), run(0.3)
    assert (exact["random"].regret.mean, exact["random"].ratio_to_random) == (0, None)
    assert set(np.round(noisy["random"].regret_by_seed, 9)) <= set(np.arange(10) / 10)
    assert noisy["random"].regret.low > 0
    assert noisy["random"].against["random:repeats=2"].p_value == 1


@pytest.mark.parametrize("name", ["rising", "shared-weights"])
def test_synthetic_rewards_rise_towards_a_known_optimum(name):
    instance = SYNTHETIC[name].draw(0)
    best = [0] * 60
    for edge in range(60):
        best[edge] = max(range(9), key=lambda op: instance.value((*best[:edge], op, *best[edge + 1 :])))
    assert instance.value(tuple(best)) == pytest.approx(instance.best)
    # The highest of nine normal draws averages 1.485 standard deviations.
    assert instance.best - instance.average == pytest.approx(60 * 1.485 * 0.006, rel=0.15)
    rewards = [instance.reward((0,) * 60) for _ in range(141)]
    assert rewards[-1] > rewards[0] + 0.3


def test_the_command_saves_what_it_prints_and_keeps_names_as_text(tmp_path):
    name, table, out = "=$a_{$[red]<b>", tmp_path / "cells.csv", tmp_path / "out"
    table.write_text(f"edge0,{name},other\na,10,5\nb,50,6\nc,30,7\n")
    printed = invoke(table, "--strategy", "abandit", "--budget", 40, "--out", out).stdout
    assert name in printed
    assert "abandit ended after 18 of 40 trials on other." in printed
    saved = json.loads((out / "comparison.json").read_text())
    regret = saved["problems"][1]["standings"]["abandit"]["regret"]
    with (out / "regret.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert {row["problem"] for row in rows} == {f"'{name}", "other"}
    last = [row for row in rows if (row["problem"], row["strategy"]) == ("other", "abandit")][-1]
    assert (last["trials"], float(last["mean"])) == ("40", pytest.approx(regret["mean"]))
    assert name in ElementTree.parse(out / "regret.svg").getroot().itertext()


def test_json_stands_alone_and_a_seeds_result_does_not_depend_on_the_others():
    def regrets(first):
        printed = invoke("--strategy", "evolution", "--first-seed", first, "--json").stdout
        return json.loads(printed)["overall"]["evolution"]["regret_by_seed"]

    assert regrets(0)[2:] == regrets(2)[:3]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["risng"], "Did you mean 'rising'"),
        (["rising", "rising"], "same name"),
        (["--strategy", "surogate"], "Did you mean 'surrogate'"),
        (["--noise", "nan"], "--noise"),
        (["--budget", "5000"], "at most 1000 trials"),
    ],
)
def test_bad_arguments_name_the_hint(arguments, message):
    with pytest.raises(InputError, match=message):
        invoke(*arguments)
