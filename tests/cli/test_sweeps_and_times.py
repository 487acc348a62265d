import csv
import json

import pytest

from robustbench_nas.store.run_folder import RunFolder
from tests.command import rbnas

pytestmark = pytest.mark.figures

GRID = """\
dataset = "digits"
eps = 0.1
test_images = 60
models = ["lenet:width=0.25"]
defenses = ["standard"]
attacks = ["fgsm"]
ranking_attack = "pgd:steps=3"
train = { epochs = 1, optimizer = "adam", lr = 0.01, batch_size = 32, held_out = 16, check_steps = 1 }

[tables.budgets]
sweep_name = "eps"
sweep = [0, "8/255", 0.4]
test_eps = "{x}"
show_minimum = true
published = "learned-optimizer-imagenet"

[tables.lengths]
sweep = [1, 2]
train.epochs = "{x}"

[tables.times]
layout = "time"
defenses = ["standard", "fgsm-rs"]
published = "learned-optimizer-epoch"
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweeps")
    (folder / "grid.toml").write_text(GRID)
    result = rbnas("bench", "--grid", folder / "grid.toml", "--out", folder, "--workers", 1)
    assert result.code == 0, result.err
    return RunFolder(folder)


def lines(run, table, origin="measured"):
    with (run.report_folder / f"{table}.csv").open(encoding="utf-8") as file:
        return [line for line in csv.DictReader(file) if line["origin"] == origin]


def test_a_sweep_of_eps_attacks_one_model_at_each_budget(run):
    assert len({row.runs[0].model for row in run.manifest().tables[0].rows}) == 1
    none, small, large = lines(run, "budgets")
    assert [float(line["eps"]) for line in (none, small, large)] == [0, 8 / 255, 0.4]
    assert (
        float(none["Clean (%)"]) == float(none["Min (%)"]) > float(small["Min (%)"]) > float(large["Min (%)"])
    )
    assert float(small["Min (%)"]) == min(float(small["fgsm (%)"]), float(small["pgd:steps=3 (%)"]))
    assert [line["Min (%)"] for line in lines(run, "budgets", "published")] == [
        "0.0",
        "4.88",
        "4.8",
        "6.04",
        "5.79",
    ]
    assert (run.report_folder / "budgets.md").read_text(encoding="utf-8").count("Measured") == 1
    assert "pgd:steps=3" in (run.report_folder / "figures/sweep-budgets-1.svg").read_text(encoding="utf-8")


def test_models_of_a_sweep_are_told_apart_and_unlike_budgets_never_ranked_together(run):
    rankings = json.loads(rbnas("leaderboard", run.root, "--json").out)["leaderboard"]
    assert [ranking["setting"]["threat"]["eps"] for ranking in rankings] == [0, 8 / 255, 0.4, 0.1]
    assert {"lenet:width=0.25 (x=1)", "lenet:width=0.25 (x=2)"} < {
        row["network"] for row in rankings[3]["rows"]
    }


def test_a_table_of_times_gives_the_recorded_paces(run):
    for row, line in zip(run.manifest().tables[2].rows, lines(run, "times"), strict=True):
        training, attack = (
            run.stage(key).record() for key in (row.runs[0].model, row.runs[0].attacks["fgsm"])
        )
        assert float(line["Epoch (s)"]) == pytest.approx(training.pace, abs=1e-6)
        assert float(line["fgsm time (s)"]) == pytest.approx(100 * attack.pace, abs=1e-6)
        assert 0 < training.pace < training.seconds
    assert "2.20" in (run.report_folder / "times.md").read_text(encoding="utf-8")


def test_a_sweep_that_changes_nothing_is_refused(run):
    result = rbnas("bench", "--grid", run.root / "grid.toml", "--set", "test_eps=0.2", "--dry-run")
    assert (result.code, "nothing changes along the sweep" in result.err) == (2, True)
