"""Time budgets, on a made-up machine that is slow and whose clock stands still."""

import filecmp
import json
import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from pydantic import TypeAdapter

import robustbench_nas as rb
from robustbench_nas.api import runs
from robustbench_nas.api.runs import bench_grid, plan_alone, plan_grid
from robustbench_nas.core.durations import Duration
from robustbench_nas.data.built_in.digits import Digits
from robustbench_nas.execution.options import Execution
from robustbench_nas.execution.scheduler import run_stages
from robustbench_nas.grids.reading import Document
from robustbench_nas.planning.budget import budget
from robustbench_nas.planning.cost import yardstick
from robustbench_nas.planning.cost.rates import Rates
from tests.command import rbnas

pytestmark = pytest.mark.filterwarnings("ignore:training-")
DIGITS = {"dataset": "digits", "eps": 0.1}
ONE_WORKER = Execution("cpu", None, 1)


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    machine = SimpleNamespace(speed=1, now=0)
    monkeypatch.setattr(yardstick, "_LONGEST", 0)
    monkeypatch.setattr(
        yardstick, "rates_like", lambda *_: Rates(*[2e7 * machine.speed] * 2, None, 1e12, 1e12)
    )
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: machine.now))
    monkeypatch.chdir(tmp_path)
    return machine


def planned(keys, execution=ONE_WORKER):
    grid = bench_grid(Document(DIGITS | keys, Path("grid")), {}, None, {}, None, execution)
    return plan_grid(grid, (), Path("run"), execution)


def seconds_by_kind(run, kind):
    return [seconds for key, seconds in run.timing.seconds.items() if key.startswith(kind)]


@pytest.mark.parametrize(
    ("text", "seconds"), [("90s", 90), ("15m", 900), ("1h 30min", 5400), ("2 Hours", 7200)]
)
def test_a_duration_is_read_as_people_write_it(text, seconds):
    assert TypeAdapter(Duration).validate_python(text) == seconds


@pytest.mark.parametrize("text", ["15", "soon", "0m", "-5m", "1e400h"])
def test_an_unclear_duration_is_refused(text):
    result = rbnas("train", "lenet", "--dataset=digits", "--eps=0.1", f"--time-budget={text}")
    assert (result.code, "time_budget" in result.err) == (2, True)


@pytest.mark.parametrize("workers", [1, 2])
def test_all_open_trainings_get_equal_time_and_the_plan_fills_the_budget(workers):
    keys = {
        "models": ["lenet:width=0.1", "lenet:width=0.3"],
        "defenses": ["fgsm-rs", "pgd"],
        "time_budget": "5h",
    }
    run = planned(keys, Execution("cpu", None, workers))
    trainings = seconds_by_kind(run, "train")
    assert len(trainings) == 4 and max(trainings) < 1.05 * min(trainings)
    assert sum(run.timing.seconds.values()) == pytest.approx(5 * 3600 * workers, rel=0.05)


@pytest.mark.parametrize("whole", [{}, {"time_budget": "9h"}])
def test_a_training_time_holds_for_every_network_and_a_budget_scales_it(whole):
    rows = {"short": {"training_time": "20m"}, "long": {"training_time": "1h", "defenses": ["fgsm-rs"]}}
    run = planned({"models": ["lenet:width=0.1", "lenet:width=0.3"], "tables": {"t": {"rows": rows}}} | whole)
    times = sorted(seconds_by_kind(run, "train"))
    assert [seconds / times[0] for seconds in times] == pytest.approx([1, 1, 3, 3], rel=0.05)
    if whole:
        assert sum(run.timing.seconds.values()) == pytest.approx(9 * 3600, rel=0.05)
    else:
        assert times[0] == pytest.approx(1200, rel=0.05)


@pytest.mark.slow
def test_tables_with_a_training_time_can_be_run_one_by_one(machine):
    tables = "tables.a.defenses = 'standard'\ntables.b.defenses = 'fgsm-rs'"
    keys = (
        "dataset = 'digits'\neps = 0.1\nmodels = 'lenet:width=0.1'\nranking_attack = 'fgsm'\ntest_images = 9"
    )
    Path("grid.toml").write_text(f"{keys}\ntraining_time = '30s'\n{tables}")
    for table in "ab":
        assert rbnas("bench", "--grid=grid.toml", "--out=run", "--workers=1", f"--only={table}").code == 0
        machine.speed *= 3
    assert [table.rows[0].worst_case.seeds for table in rb.load_report("run").tables] == [1, 1]
    assert rbnas("merge", "run", "--out=all").code == 0
    more = rbnas("bench", "--grid=grid.toml", "--out=all", "--workers=1", "--seeds=2")
    assert "6 computed, 6 reused" in more.err


def test_a_users_length_wins_and_a_recipes_does_not():
    rows = {
        "own": {"label": "own", "train": {"epochs": 2}},
        "recipe": {"label": "r", "recipe": "wong2020-mnist"},
    }
    run = planned({"models": ["lenet:width=0.1"], "time_budget": "3h", "tables": {"t": {"rows": rows}}})
    own, recipe = (spec.settings for spec in run.plan.specs.values() if spec.kind == "train")
    assert (own.epochs, recipe.lr) == (2, 0.005) and recipe.epochs > 10


@pytest.mark.parametrize(
    ("keys", "cut"),
    [
        ({"train": {"epochs": 500}}, "train.epochs"),
        ({"test_images": 300, "attacks": ["square"]}, "test_images"),
    ],
)
def test_a_budget_that_cannot_hold_the_users_keys_says_what_to_cut(keys, cut):
    with pytest.raises(rb.InputError, match=f"budget of 10m cannot hold.*costs most: {cut}"):
        planned({"models": ["lenet:width=0.1"], "time_budget": "10m"} | keys)
    assert not Path("run").exists()


def test_a_short_budget_takes_fewer_test_images():
    (row,) = planned({"models": ["lenet:width=0.1"], "time_budget": "5m"}).plan.tables[0].rows
    assert (
        row.test_set
        == planned({"models": ["lenet:width=0.1"], "test_images": 200}).plan.tables[0].rows[0].test_set
    )


@pytest.mark.parametrize("strategy", ["surrogate", "abandit"])
def test_a_lone_search_fills_its_budget(strategy):
    keys = DIGITS | {"strategies": strategy, "time_budget": "20h"}
    (seconds,) = plan_alone("search", keys, {}, 0, Path("run"), ONE_WORKER).timing.seconds.values()
    assert 0.75 < seconds / (20 * 3600) < 1


@pytest.mark.slow
def test_lengths_are_chosen_once_and_a_dry_run_chooses_none(machine):
    command = ("train", "lenet:width=0.1", "--dataset=digits", "--eps=0.1", "--time-budget=5m", "--out=run")
    assert rbnas(*command, "--dry-run").code == 0 and not Path("run").exists()
    first = rbnas(*command)
    machine.speed, machine.now = 7, 1000
    again = rbnas(*command)
    assert (again.out, "0 computed, 1 reused" in again.err) == (first.out, True)


@pytest.mark.slow
def test_a_searched_network_is_timed_once_it_is_found():
    search = {"trials": 2, "scorer": "parameters", "space": "residual:max_multiply_adds=3e4"}
    keys = {"strategies": ["random"], "search": search, "ranking_attack": "fgsm", "time_budget": "2m"}
    assert planned(keys).plan.budget.waits_for
    report = rb.bench(DIGITS | keys, out="run", workers=1, progress=False)
    assert report.leaderboard[0].rows[0].worst_case.mean is not None
    assert len(list(Path("run/stages").glob("train-*/result.json"))) == 1


def race(folder, shift=0, **keys):
    digits = Digits(None).load("train")
    x, y = digits.batch(torch.arange(340), "cpu"), digits.labels[:340]
    data = {"train": (x[:300], y[:300]), "test": (x[300:], (y[300:] + shift) % 10)}
    keys = {"ranking_attack": "fgsm"} | keys
    return rb.bench(dataset=data, eps=0.1, time_budget="20m", out=folder, set=keys, workers=1, progress=False)


@pytest.mark.slow
def test_the_winner_is_the_best_on_held_out_images_whatever_the_test_labels():
    (row,), (other,) = (
        race(folder, shift).tables[0].measured[0].rows for folder, shift in (("a", 0), ("b", 3))
    )
    found = {name: one.robust or 0 for name, one in row.selection.candidates.items()}
    assert found[f"{row.network} + {row.defense}"] == max(found.values()) > min(found.values())
    assert {"fastnet", "resnet18", "vgg16"} <= {name.partition(":")[0] for name in found}
    assert other.selection == row.selection and other.clean.mean < row.clean.mean
    weights = [rb.load_model(folder).state_dict() for folder in "ab"]
    torch.testing.assert_close(*weights, rtol=0, atol=0)


@pytest.mark.slow
def test_a_search_goes_on_from_the_leader_and_ends_in_a_longer_final():
    (row,) = race("run", **{"search.trials": 2, "train.epochs": 1}).tables[0].rows
    found = {name: one.robust or 0 for name, one in row.selection.candidates.items()}
    finalists = {name.removesuffix(", 3 times as long") for name in found if name.endswith("as long")}
    neighbours = {name for name in found if " with " in name and not name.endswith("as long")}
    raced = {name for name in found if " with " not in name and not name.endswith("as long")}
    assert len(neighbours) == 2
    assert sorted(map(found.get, finalists)) == sorted(
        max(map(found.get, one)) for one in (raced, neighbours)
    )


@pytest.mark.slow
def test_a_race_that_overruns_ends_with_its_winners_trial_and_no_shorter_training(machine, monkeypatch):
    def overrun(*arguments, **keys):
        machine.now = 3600
        return run_stages(*arguments, **keys)

    monkeypatch.setattr(runs, "run_stages", overrun)
    result = rbnas("bench", "--dataset=digits", "--eps=0.1", "--time-budget=20m", "--workers=1", "--seeds=2")
    assert "keeps the model of its trial" in result.out
    (best, *_), stages = re.findall(r"([\d.]+)%  ", result.out), Path("runs/best/stages")
    model = Path(result.out.split()[-1])
    (trial,) = (one.parent for one in stages.glob(f"candidate-*/{model.name}") if filecmp.cmp(one, model))
    record = json.loads((trial / "result.json").read_text())
    assert f"{100 * record['result']['validation']['robust']:.1f}" == best
    (other_seed,) = (json.loads(one.read_text()) for one in stages.glob("train-*/spec.json"))
    assert other_seed == json.loads((trial / "spec.json").read_text())["training"] | {"seed": 1}


def test_a_row_that_tunes_its_keys_beside_a_race_is_no_race():
    tuned = {"models": "lenet:width=0.1", "candidates": {"train": {"lr": [0.01, 0.1]}}}
    plan = planned(
        {"time_budget": "9h", "tables": {"t": {"rows": {"raced": {"seeds": 2}, "tuned": tuned}}}}
    ).plan
    raced, other = plan.tables[0].rows
    assert plan.specs[other.runs[0].model].kind == "chosen"
    assert plan.winners == {raced.runs[0].model: True}


def test_no_trial_is_planned_longer_than_the_training_of_a_seed():
    run = planned({"time_budget": "9h", "seeds": 60})
    trial, *_ = (spec.training for spec in run.plan.specs.values() if spec.kind == "candidate")
    assert run.yardstick.seconds(trial) < min(seconds_by_kind(run, "chosen"))


@pytest.mark.parametrize(
    ("keys", "awp"),
    [
        ({"time_budget": "9h"}, 0.01),
        ({"time_budget": "20m"}, 0),
        ({"time_budget": "9h", "train": {"awp": 0}}, 0),
    ],
)
def test_only_a_winner_with_many_epochs_is_regularised(keys, awp):
    (chosen,) = (spec for spec in planned(keys).plan.specs.values() if spec.kind == "chosen")
    assert chosen.trainings[0].settings.awp == awp


def test_a_race_keeps_the_users_defense_and_keys():
    keys = {"defenses": ["trades:steps=1"], "train": {"pad": 1}, "time_budget": "1h"}
    specs = [spec for spec in planned(keys).plan.specs.values() if spec.kind == "candidate"]
    assert {(spec.training.defense.name, spec.training.settings.pad) for spec in specs} == {("trades", 1)}


@pytest.mark.slow
def test_the_command_ends_with_the_race_and_the_models_file_and_resumes(machine):
    command = ("bench", "--dataset=digits", "--eps=0.1", "--time-budget=30m", "--workers=1")
    result = rbnas(*command)
    assert "trained with the rest of the time" in result.out
    assert "behind)" in result.out and rb.load_model(result.out.split()[-1])
    machine.speed = 3
    assert rbnas("clean", "runs/best", "--yes").code == 0
    assert "\n0 computed" in rbnas(*command).err
    assert json.loads(rbnas("leaderboard", "runs/best", "--json").out)["run"]["reduced"] is None


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--dataset=digits", "--eps=patch:2", "--time-budget=9m", "--set=train.epochs=9999"], "cannot hold"),
        (["--dataset=digits", "--eps=0.1"], "time_budget is missing"),
        (["--grid=learned_optimizer", "--profile=paper", "--time-budget=1h"], "epochs of one size"),
        (["--grid=paper_tables", "--time-budget=1h", "--only=table1"], "whole grid"),
        (["--dataset=digits", "--eps=0.1", "--time-budget=1h", "--set=processes=2"], "in one process"),
    ],
)
def test_what_a_budget_cannot_do_is_refused(flags, words):
    result = rbnas("bench", *flags)
    assert (result.code, words in result.err) == (2, True)
