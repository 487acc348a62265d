import json
import re

import pandas as pd
import pytest

from robustbench_nas.core.records import Environment, Failure
from robustbench_nas.core.results import ModelResult, ResultWarning
from tests.reporting.runs import paper_like, span
from tests.reporting.test_robustbench import autoattack, exported


@pytest.fixture
def two_seeds(run):
    warned = ModelResult(parameters=1, warnings=[ResultWarning(code="collapse", message="It collapsed.")])
    first = {"clean": span(90), "A": span(60), "B": span(10, 80)}
    second = {"model": warned, "clean": span(80), "A": span(30), "B": span(20)}
    run.table(run.row("net", first, second, seeds=[7, 3]))
    return run


def test_records_hold_each_seeds_own_accuracy_and_warnings(two_seeds):
    frame = pd.DataFrame(two_seeds.report(reduced="One epoch.").records())
    assert frame.pivot(index="seed", columns="attack", values="accuracy").to_dict("index") == {
        7: {"clean": 0.9, "A": 0.6, "B": 0.7, "worst case": 0.5},
        3: {"clean": 0.8, "A": 0.3, "B": 0.2, "worst case": 0.2},
    }
    assert set(zip(frame.seed, frame.warnings, strict=True)) == {(7, ""), (3, "collapse")}
    context = frame[["table", "dataset", "norm", "eps", "images", "reduced"]].drop_duplicates()
    assert context.to_numpy().tolist() == [["main", "digits", "linf", 0.3, 100, "One epoch."]]


def test_json_knows_seeds_by_their_numbers(two_seeds):
    stored = json.loads(two_seeds.report().to_json())
    assert stored["leaderboard"][0]["rows"][0]["worst_case"]["by_seed"] == {"7": 0.5, "3": 0.2}


def test_export_knows_seeds_by_their_numbers(run):
    run.table(run.row("net", {"A": autoattack(span(50))}, {"A": autoattack(span(20))}, seeds=[7, 3]))
    figures = [json.loads(exported(run, "--row=1", *flags).out)["reported"] for flags in ([], ["--seed=3"])]
    assert figures == ["50.00", "20.00"]
    assert "seeds 7, 3, not 0" in exported(run, "--row=1", "--seed=0").err


def test_a_missing_accuracy_is_none_with_its_reason(run):
    run.table(run.row("net", {"A": span(9), "B": Failure(cause="error", message="no")}), run.row("bare", {}))
    found = [(r["network"], r["attack"], r["accuracy"], r["status"]) for r in run.report().records()]
    assert found == [
        ("net", "clean", 1, "done"),
        ("net", "A", 0.09, "done"),
        ("net", "B", None, "failed"),
        ("net", "worst case", None, "failed"),
        ("bare", "clean", 1, "done"),
    ]


def test_an_attack_cannot_pass_for_the_worst_case(run):
    run.table(run.row("net", {"worst case": span(50), "A": span(9)}))
    assert [r["accuracy"] for r in run.report().records() if r["attack"] == "worst case"] == [0.09]


def test_records_are_flat_and_hold_nothing_published(tmp_path):
    records = paper_like(tmp_path, seeds=1).report().records()
    assert {record["dataset"] for record in records} == {"digits"}
    assert all(isinstance(value, str | int | float | None) for record in records for value in record.values())


def test_a_report_shows_itself_without_styling_the_notebook(run):
    run.table(run.row("<i>net", {"A": span(50)}))
    report = run.report(reduced="One epoch.")
    assert (
        repr(report) == str(report) == "<Report of 'mine (demo)': 1 table, 1 row on the leaderboard, reduced>"
    )
    html = report._repr_html_()
    assert all(text in html for text in ("&lt;i&gt;net", "50.0", "One epoch."))
    assert "<script" not in html
    rules = re.findall(r"([^{}]+)\{", re.search("<style>(.*)</style>", html, re.S)[1])
    assert {selector.split()[0] for rule in rules for selector in rule.split(",")} == {".rbnas-report"}


def test_a_search_on_a_faulty_gpu_marks_all_that_came_of_it_and_nothing_else(run):
    gpu = Environment(device="cuda", hardware="H100", threads=1, versions={"torch": "2.11.0+cu128"})
    row = run.row("net", {"A": span(9), "cost": {"environment": gpu}}, {"A": span(9)}, strategy="random")
    run.table(row)
    file = run.folder.stage(row.runs[0].search).record_file
    file.write_text(json.dumps(json.loads(file.read_text()) | {"format": 1}))
    report = run.report()
    assert {(r["seed"], r["warnings"]) for r in report.records()} == {(0, "pooling-fault"), (1, "")}
    assert [warning.code for warning in report.tables[0].rows[0].attacks["A"].warnings] == ["pooling-fault"]
    assert "!a pooling-fault" in run.screen().partition("Leaderboard")[2]
