import csv
import io
import json
import re

import pytest

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.published import load_published
from robustbench_nas.core.records import Environment, Failure
from robustbench_nas.core.results import ModelResult, ResultWarning, SearchResult
from robustbench_nas.core.shipped import built_in_grids, published_tables
from robustbench_nas.grids.grid import load_grid
from tests.reporting.runs import GENOTYPE, FakeRun, span

NOTHING = {"clean": None, "A": None}


def cells(run, network):
    """The row's cells in the first table's Markdown."""
    lines = [[cell.strip() for cell in line.split("|")[1:-1]] for line in run.files()["main.md"].splitlines()]
    return next(line[1:] for line in lines if line and line[0] == network)


def test_cells_give_mean_and_standard_deviation(run):
    run.table(run.row("net", *({"clean": span(99), "A": span(correct)} for correct in (70, 80, 90))))
    assert cells(run, "net")[:3] == ["pgd", "99.0±0.0", "80.0±10.0"]


def test_one_image_in_ten_thousand_shows(tmp_path):
    run = FakeRun(tmp_path, images=10_000)
    run.table(run.row("net", {"A": span(9_999)}))
    assert cells(run, "net")[2] == "99.99"


@pytest.mark.parametrize(
    ("seed", "why"),
    [
        ({"A": None}, "not run"),
        ({"A": Failure(cause="killed", message="signal 9")}, "failed"),
        ({**NOTHING, "model": Failure(cause="diverged", message="NaN")}, "diverged"),
        ({**NOTHING, "model": None, "search": Failure(cause="diverged", message="NaN")}, "diverged"),
        ({**NOTHING, "model": None, "search": Failure(cause="disk", message="full")}, "failed"),
    ],
)
def test_a_missing_result_shows_why(run, seed, why):
    run.table(run.row("net", seed, strategy="random"))
    assert cells(run, "net")[2] == why
    files = run.files()
    assert next(csv.DictReader(io.StringIO(files["main.csv"])))["A (%)"] == why
    figure = json.loads(files["main.json"])["tables"][0]["measured"][0]["rows"][0]["attacks"]["A"]
    assert (figure["mean"], figure["missing"][0]["status"]) == (None, why)


def test_a_truncated_record_is_no_result(run):
    row = run.row("net", {"A": span(50)})
    run.table(row)
    file = run.folder.stage(row.runs[0].attacks["A"]).record_file
    file.write_bytes(file.read_bytes()[:-9])
    assert cells(run, "net")[2] == "not run"


def test_a_lost_training_record_does_not_silently_lose_its_warnings(run):
    run.table(run.row("net", {"model": None, "A": span(50)}))
    assert "lost-record" in run.screen()


def test_a_row_with_some_seeds_done_says_so(run):
    run.table(run.row("net", {"A": span(50)}, {"A": Failure(cause="error", message="out of luck")}))
    assert cells(run, "net")[2] == "50.0 (1/2)"
    assert "out of luck" in run.screen()
    assert "1 of 2" in run.files()["main.csv"]


def test_search_cost_names_its_device_and_hardware(run):
    gpu = Environment(device="cuda", hardware="Big Card", threads=1, versions={})
    run.table(
        run.row("fixed", {"model": ModelResult(parameters=3_274_634)}),
        run.row("a", {"cost": {"seconds": 6948, "environment": gpu}}, strategy="abandit"),
        run.row("b", {"cost": {"seconds": 12}}, strategy="ucbnas-pruning"),
        run.row("c", {"model": ModelResult(parameters=420)}, strategy="random"),
    )
    assert cells(run, "fixed")[2:] == ["3.275", "-", "Fixed"]
    assert cells(run, "a")[3:] == ["1.93 h on GPU", "Anti-Bandit"]
    assert cells(run, "b")[3:] == ["12.0 s on CPU", "Bandit"]
    assert cells(run, "c")[2:] == ["0.00042", "1.5 min on CPU", "random"]
    assert "one search on Abacus 9, 2 threads; Big Card." in run.files()["main.md"]


def test_transfer_columns_are_black_box_and_name_their_source(run):
    run.table(
        run.row("net", {"PGD": span(5), "BIM": run.outcome(span(7), "transfer")}, transfer_source="copy")
    )
    assert cells(run, "net (copy)")[2:4] == ["5.0", "7.0"]
    assert re.search(r"PGD \| +BIM \(black-box\) \|", run.files()["main.md"])


def test_the_cross_has_clean_and_worst_case_for_each_pair(run):
    run.table(
        run.row("a", {"clean": span(95), "A": span(80), "B": span(10, 90)}, defense="pgd"),
        run.row("a", {"A": span(80), "B": None}, defense="trades"),
        run.row("b", {"A": span(30), "B": span(20)}, defense="trades"),
        layout="cross",
    )
    assert cells(run, "a") == ["95.0 / 70.0", "100.0 / not run"]
    assert cells(run, "b") == ["-", "100.0 / 20.0"]


def test_the_cross_names_rows_with_fewer_attacks_and_never_calls_clean_accuracy_the_worst_case(run):
    run.table(
        run.row("all", {"A": span(80), "B": span(70)}),
        run.row("some", {"A": span(80)}),
        run.row("none", {"clean": span(95)}),
        layout="cross",
    )
    assert cells(run, "none") == ["95.0 / not run"]
    notes = re.findall(r"(\w+) \+ pgd did not face them all. It faced: (.*)\.", run.files()["main.md"])
    assert notes == [("some", "A"), ("none", "no attack")]


def test_thirty_rows_that_share_a_warning_get_one_note(run):
    def seed(index):
        warning = ResultWarning(code="near-chance", message=f"Rewards stayed at {index}.")
        return {"search": SearchResult(genotype=GENOTYPE, trials=(), distinct_networks=1, warnings=[warning])}

    run.table(
        *(run.row(f"n{index}", seed(index), strategy="random") for index in range(30)), run.row("ok", {})
    )
    files = run.files()
    for text in (files["main.md"], files["leaderboard.md"]):
        assert len(re.findall(r"n\d+ !a", text)) == 30
        assert "ok !a" not in text
        assert text.count("Rewards stayed") == 1
        assert "(for example, n0 + " in text
    assert files["main.csv"].count("Rewards stayed") == 30
    assert "Rewards stayed at 29." in files["index.html"]


def test_published_rows_are_labelled_in_every_format_and_never_ranked(run):
    run.table(run.row("net", {"PGD-40": span(50)}), published="abanditnas-table1")
    files = run.files()
    for text in (files["main.md"], files["main.tex"], files["index.html"], run.screen()):
        assert text.index("Measured: digits") < text.index("Published: MNIST") < text.index("97.01")
        assert "97.58" in text
    lines = list(csv.DictReader(io.StringIO(files["main.csv"])))
    assert [(line["origin"], line["dataset"], line["PGD-40 (%)"]) for line in (lines[0], lines[-1])] == [
        ("measured", "digits", "50.0"),
        ("published", "MNIST", "97.01"),
    ]
    assert len(json.loads(files["main.json"])["tables"][0]["published"]["rows"]) == 5
    assert not any("ABanditNAS" in text for name, text in files.items() if name.startswith("leaderboard"))


@pytest.mark.parametrize("name", published_tables())
def test_each_published_figure_has_its_column_in_a_built_in_grid(name):
    tables = [table for grid in built_in_grids() for table in load_grid(grid).tables]
    table = next(table for table in reversed(tables) if table.head.published == name)
    columns = {column for block in table.blocks.values() for column in block.attacks}
    assert {column for row in load_published(name).rows for column in row.attacks} == columns


def test_an_unknown_published_entry_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean 'abanditnas-table1'"):
        load_published("abanditnas-tabel1")
