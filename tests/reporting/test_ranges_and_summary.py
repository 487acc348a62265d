import io
import re

from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console

from robustbench_nas.core import uncertainty
from robustbench_nas.core.manifest import SweepPoint
from robustbench_nas.core.records import Failure
from robustbench_nas.core.results import ModelResult, ResultWarning
from robustbench_nas.core.uncertainty import Sample, rank_ranges
from robustbench_nas.reporting.formats.latex import as_latex
from robustbench_nas.reporting.tables.layouts import text_table
from robustbench_nas.reporting.terminal import print_summary
from tests.reporting.runs import paper_like, span

IMAGES = 61
MASKS = st.builds(lambda start, length: span(start, start + length), st.integers(0, 11), st.integers(0, 50))


@given(st.lists(st.lists(MASKS, min_size=1, max_size=5), max_size=12))
def test_ranges_count_what_the_paired_test_says_of_every_pair(rows):
    samples = [Sample(masks, IMAGES) for masks in rows]
    expected = [
        (
            1 + sum(other.mean > one.mean and one.differs_from(other) for other in samples),
            len(samples) - sum(other.mean < one.mean and one.differs_from(other) for other in samples),
        )
        for one in samples
    ]
    assert rank_ranges(samples) == expected


def test_ranges_hold_across_blocks_of_rows():
    # Between nested rows McNemar's test needs a lead of six images: 5 / sqrt(6) > 1.96 > 4 / sqrt(5).
    rows = 2 * uncertainty._ROWS_A_BLOCK + 30
    ranges = rank_ranges([Sample([span(rows - index)], rows) for index in range(rows)])
    assert ranges == [(max(1, rank - 5), min(rows, rank + 5)) for rank in range(1, rows + 1)]


def latex(run):
    report = run.report()
    return as_latex(text_table(report.tables[0], report.run), ())


def bold(run):
    return re.findall(r"\\textbf\{([\d. /]+)\}", latex(run))


def test_latex_sets_the_best_measured_figures_in_bold_and_no_published_one(run):
    rows = [
        run.row("a", {"clean": span(90), "FGSM": span(9), "PGD-40": span(5)}),
        run.row("b", {"clean": span(80), "FGSM": span(10), "PGD-40": span(5)}),
    ]
    run.table(*rows, published="abanditnas-table1")
    assert bold(run) == ["90.0", "5.0", "10.0", "5.0"]


def test_figures_of_unlike_settings_do_not_compete_for_bold(run):
    def row(name, eps, left):
        plain = run.row(name, {"clean": None, "A": span(left)}, eps=eps)
        return plain.model_copy(update={"sweep": SweepPoint(name="eps", value=eps)})

    run.table(row("a", 0.1, 70), row("b", 0.1, 60), row("a", 0.2, 20), row("b", 0.2, 30), row("a", 0.3, 9))
    assert bold(run) == ["70.0", "30.0"]


def test_a_long_latex_table_has_one_label_and_its_caption_stays_text(run):
    run.table(*(run.row(f"n{index}", {}) for index in range(45)), name="my_table", caption=r"5% of \x")
    assert re.findall(r"\\(?:caption|label).*", latex(run)) == [
        r"\caption{5\% of \textbackslash{}x}",
        r"\label{tab:my_table}",
        r"\caption{5\% of \textbackslash{}x (continued)}",
    ]


def test_the_summary_fits_a_screen_and_hides_no_doubt_about_the_rows_it_leaves_out(tmp_path):
    run = paper_like(tmp_path, seeds=1)
    warned = ModelResult(parameters=1, warnings=[ResultWarning(code="collapse", message="A long story.")])
    last = run.row("last", {"model": warned, "A": Failure(cause="diverged", message="NaN")}, eps=0.9)
    run.table(*(run.row("net", {"A": span(9)}, eps=step / 100) for step in range(1, 9)), last, name="more")
    report, console = run.report(reduced="One epoch."), Console(file=io.StringIO(), width=100)
    print_summary(report, console, run.folder)
    screen = console.file.getvalue()
    assert len(screen.splitlines()) <= 40
    assert report.leaderboard[0].rows[0].network in screen
    facts = ["of 18 rows", "6 more rankings", "collapse (1 row)", "1 row diverged", "One epoch."]
    assert all(fact in screen for fact in [*facts, "same attacks", str(tmp_path / "report")]), screen
