import re
from xml.etree import ElementTree

import pytest

from robustbench_nas.core.manifest import SweepPoint
from robustbench_nas.core.results import Epoch, ModelResult, ResultWarning, SearchResult, Trial
from robustbench_nas.reporting.plots.accuracy import sweep_curves
from robustbench_nas.reporting.plots.canvas import Looks
from robustbench_nas.reporting.plots.progress import options_in_play
from tests.reporting.runs import GENOTYPE, span

pytestmark = pytest.mark.figures

TRIALS = [Trial(choice=choice, reward=0.5) for choice in [(0, 1), (1, 2), (1, 3), (1, 3)]]
SEARCH = SearchResult(genotype=GENOTYPE, ops=["skip", "$op"], trials=TRIALS, distinct_networks=3)
MODEL = ModelResult(parameters=5, epochs=[Epoch(loss=1, clean=0.5, robust=0.2)] * 2, kept_epoch=2)


def texts(file):
    return {element.text for element in ElementTree.parse(file).iter("{http://www.w3.org/2000/svg}text")}


def test_an_option_is_in_play_until_its_last_trial():
    assert options_in_play(SEARCH) == [[2, 1, 0, 0], [3, 2, 2, 2]]


@pytest.mark.slow
def test_figures_keep_names_as_text_say_what_was_reduced_and_go_when_stale(run):
    stages = {"search": SEARCH, "model": MODEL, "A": span(50)}
    run.table(run.row("_$\\x{$ <b>", stages, strategy="abandit"), run.row("网络", {"A": span(9)}))
    page, folder = run.files(reduced="One epoch.")["index.html"], run.folder.report_folder / "figures"
    names = {"trade-offs-1", "intervals-1", "training-main-1", "cells-1", "search-1"}
    assert {file.name for file in folder.iterdir()} == {
        f"{name}.{kind}" for name in names for kind in ("svg", "pdf")
    }
    assert page.count('<img src="data:') == page.count(" src=") == 5
    order = re.findall(r"<table>|figures/([\w-]+)\.pdf", page)
    assert order == ["intervals-1", "", "trade-offs-1", "", "training-main-1", "cells-1", "search-1"]
    assert {"_$\\x{$ <b> + pgd", "网络 + pgd"} <= texts(folder / "trade-offs-1.svg")
    assert "skip" in texts(folder / "cells-1.svg")
    assert all("Reduced run: One epoch." in texts(file) for file in folder.glob("*.svg"))

    (folder / "mine.svg").write_text("mine")
    run.tables.clear()
    run.table(name="empty")
    run.files()
    assert [file.name for file in folder.iterdir()] == ["mine.svg"]


def swept(row, value):
    return row.model_copy(update={"sweep": SweepPoint(name="steps", value=value)})


def test_curves_mark_doubtful_points_and_never_join_two_rows(run):
    short = run.outcome(span(80), warnings=[ResultWarning(code="short-reach", message="Too short.")])
    rows = [
        swept(run.row(f"net{index}", {"A": result}), 1 + index // 2).model_copy(update={"network": "net"})
        for index, result in enumerate([short, span(10), span(70), span(5)])
    ]
    run.table(*rows)
    axes = sweep_curves(run.report().tables[0].rows, "steps", "digits", Looks()).axes[0]
    drawn = {(*map(round, line.get_ydata()), line.get_markerfacecolor() == "white") for line in axes.lines}
    assert {(80, 70, False), (10, 5, False), (80, True)} <= drawn
    run.files()
    assert any("short-reach" in text for text in texts(run.folder.report_folder / "figures/sweep-main-1.svg"))


def test_each_table_gets_its_best_search_drawn(run):
    run.table(*(run.row(f"net{index}", {"A": span(50)}, strategy="abandit") for index in range(5)))
    run.table(run.row("last", {"A": span(1)}, strategy="abandit"), name="other")
    assert "The cells found by last" in run.files()["index.html"]
