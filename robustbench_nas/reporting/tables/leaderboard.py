"""The leaderboard, laid out for reading."""

from collections import Counter
from collections.abc import Iterable, Iterator

from robustbench_nas.core.robustbench import WHY_AN_ESTIMATE
from robustbench_nas.core.text import counted
from robustbench_nas.reporting.results.costs import unlike_costs
from robustbench_nas.reporting.results.leaderboard import LeaderboardRow, Ranking
from robustbench_nas.reporting.results.model_groups import Setting
from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.results.statistic import Statistic
from robustbench_nas.reporting.tables.column import Column, statistic_column
from robustbench_nas.reporting.tables.columns import DEFENSE, PROVED_NOTE, SHARED_COSTS
from robustbench_nas.reporting.tables.legend import BLANK, Legend, RowWriter, heading, percent_decimals
from robustbench_nas.reporting.tables.text_table import Cell, Header, Section, TextTable

_UNRELIABLE = Cell("unreliable")


def _accuracy(statistic: Statistic, writer: RowWriter) -> Cell:
    return Cell(writer.percent(statistic), score=writer.score(statistic))


def _rank(row: LeaderboardRow, _: RowWriter) -> Cell:
    if row.rank_range:
        return Cell("–".join(map(str, dict.fromkeys(row.rank_range))))
    return _UNRELIABLE if row.unreliable else BLANK


def _interval(row: LeaderboardRow, writer: RowWriter) -> Cell:
    ends = [f"{100 * end:.{percent_decimals(writer.setting)}f}" for end in row.interval or ()]
    return Cell("–".join(ends)) if ends else BLANK


_COLUMNS: list[Column[LeaderboardRow]] = [
    Column(
        Header("Rank", numeric=False), _rank, ("best_rank", "worst_rank"), lambda row: row.rank_range or ()
    ),
    Column(
        Header("Network", numeric=False),
        lambda row, writer: Cell(row.network, writer.marks(row.warnings)),
        ["network"],
        lambda row: [row.network],
    ),
    DEFENSE,
    statistic_column(Header("Clean", block="figures"), lambda row: row.clean, _accuracy),
    statistic_column(Header("Worst case", block="figures"), lambda row: row.worst_case, _accuracy),
    Column(
        Header("95% interval", block="figures"),
        _interval,
        ("95% low (%)", "95% high (%)"),
        lambda row: [round(100 * end, 6) for end in row.interval or ()],
    ),
]


_PROVED: Column[LeaderboardRow] = statistic_column(
    Header("Proved", block="figures"), lambda row: row.certified, _accuracy
)


_ROBUSTBENCH: Column[LeaderboardRow] = Column(
    Header("RobustBench", block="published"),
    lambda row, _: Cell(str(row.robustbench)) if row.robustbench else BLANK,
    ("robustbench_best_place", "robustbench_worst_place", "robustbench_is_estimate"),
    lambda row: (*row.robustbench.places, row.robustbench.is_estimate) if row.robustbench else (),
)


def columns_of(report: RunResults, *, with_costs: bool = True) -> list[Column[LeaderboardRow]]:
    rows = [row for ranking in report.rankings for row in ranking.rows]
    optional: tuple[tuple[Column[LeaderboardRow], bool], ...] = (
        (_PROVED, any(row.certified for row in rows)),
        (_ROBUSTBENCH, any(row.robustbench for row in rows)),
        *((cost, with_costs and any(map(cost.has_a_number, rows))) for cost in SHARED_COSTS),
    )
    return [*_COLUMNS, *(column for column, is_needed in optional if is_needed)]


def _placing_notes(rankings: Iterable[Ranking]) -> Iterator[str]:
    places = [
        (ranking.setting, row.robustbench) for ranking in rankings for row in ranking.rows if row.robustbench
    ]
    for setting, source in dict.fromkeys((setting, place.source) for setting, place in places):
        yield f"RobustBench: on {setting.dataset} in {setting.threat.norm}, the place among {source}."
    if any(place.is_estimate for _, place in places):
        yield f'"About" marks an estimate. {WHY_AN_ESTIMATE}'


def leaderboard_table(report: RunResults) -> TextTable:
    legend = Legend()
    sections = [_section(ranking, legend, columns_of(report)) for ranking in report.rankings]
    notes = [
        *_method_notes(report.rankings),
        *_rank_notes(sections),
        *_cost_notes(report.rankings),
        *dict.fromkeys(_placing_notes(report.rankings)),
        *legend.notes(),
    ]
    headers = [column.header for column in columns_of(report)]
    return TextTable(
        "Leaderboard",
        headers,
        sections,
        report.run.reduced,
        legend.warnings(),
        notes,
        name="leaderboard",
        quiet=legend.quiet(),
    )


def leaderboard_top(report: RunResults, most_rows: int, most_rankings: int) -> TextTable:
    """Shows the top of the longest rankings, and names the warnings and gaps of all rows in brief."""
    longest = sorted(report.rankings, key=lambda ranking: -len(ranking.rows))[:most_rankings]
    lines_of: dict[Setting, int] = {}
    for ranking in reversed(longest):  # A short ranking leaves its spare lines to the longer ones.
        even = (most_rows - sum(lines_of.values())) // (len(longest) - len(lines_of))
        lines_of[ranking.setting] = min(len(ranking.rows), even)
    legend, sections, columns = Legend(), [], columns_of(report, with_costs=False)
    for ranking in (ranking for ranking in report.rankings if ranking.setting in lines_of):
        section, lines = _section(ranking, legend, columns), lines_of[ranking.setting]
        cut = f"; the top {lines} of {len(ranking.rows):,} rows" * (len(ranking.rows) > lines)
        sections.append(Section(section.heading + cut, section.rows[:lines]))
    notes = ["Accuracy in percent; the worst case is per image, and an upper bound.", *_rank_notes(sections)]
    notes += [*_cost_notes(longest), *dict.fromkeys(_placing_notes(longest))]
    alerts, notes = list(_brief_alerts(report.rankings)), [*_brief_warnings(report.rankings, legend), *notes]
    if left_out := len(report.rankings) - len(longest):
        notes.append(f"Not shown: {counted(left_out, 'more ranking')}.")
    headers = [column.header for column in columns]
    return TextTable("Leaderboard", headers, sections, report.run.reduced, alerts, notes + legend.notes())


def _cost_notes(rankings: Iterable[Ranking]) -> list[str]:
    ranked = ([(row.name, row) for row in ranking.rows if row.rank_range] for ranking in rankings)
    return list(dict.fromkeys(note for rows in ranked for note in unlike_costs(rows)))


def _brief_warnings(rankings: tuple[Ranking, ...], legend: Legend) -> Iterator[str]:
    rows = [row for ranking in rankings for row in ranking.rows]
    codes = Counter(code for row in rows for code in dict.fromkeys(warning.code for warning in row.warnings))
    if codes:
        listed = (f"{legend.mark(code)} {code} ({counted(count, 'row')})" for code, count in codes.items())
        yield f"Warnings: {', '.join(listed)}."


def _brief_alerts(rankings: tuple[Ranking, ...]) -> Iterator[str]:
    rows = [row for ranking in rankings for row in ranking.rows]
    gaps = Counter(row.worst_case.status for row in rows if row.worst_case.missing)
    if gaps:
        listed = (f"{counted(count, 'row')} {status}" for status, count in gaps.items())
        yield f"Seeds or attacks are missing: {', '.join(listed)}."
    if any(
        len({frozenset(row.attacks) for row in ranking.rows if row.rank_range}) > 1 for ranking in rankings
    ):
        yield "Not every row faced the same attacks."


def _section(ranking: Ranking, legend: Legend, columns: list[Column[LeaderboardRow]]) -> Section:
    lines = []
    for row, network in zip(ranking.rows, ranking.networks(), strict=True):
        named = row.model_copy(update={"network": network})
        writer = RowWriter(legend, named.name, ranking.setting)
        lines.append(legend.line((column.cell(named, writer) for column in columns), row.unreliable))
    return Section(heading(ranking.setting), lines)


def _method_notes(rankings: tuple[Ranking, ...]) -> Iterator[str]:
    yield "Accuracy in percent. In the worst case, an image counts only if it survives every attack."
    yield "Each worst case is an upper bound: a stronger attack may break more images."
    if any(row.certified for ranking in rankings for row in ranking.rows):
        yield PROVED_NOTE
    for ranking in rankings:
        if attacks := _attacks_faced(ranking):
            yield f"Attacks on {ranking.setting.dataset}, {ranking.setting.threats}: {attacks}."
    seeds = sorted({entry.worst_case.seeds for ranking in rankings for entry in ranking.rows} - {0})
    if seeds == [1]:
        yield "One seed: intervals and ties allow for the test images, but not for luck in training."
    elif seeds:
        counts = str(seeds[0]) if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]}"
        yield f"{counts} seeds a row: intervals and ties allow for the test images and for the seeds."


def _attacks_faced(ranking: Ranking) -> str:
    ranked = [entry for entry in ranking.rows if entry.rank_range]
    faced = Counter(attack for entry in ranked for attack in entry.attacks)
    by_all = ", ".join(attack for attack, rows in faced.items() if rows == len(ranked))
    by_some = ", ".join(attack for attack, rows in faced.items() if rows < len(ranked))
    if not by_some:
        return by_all
    if not by_all:
        return f"{by_some}. None was run on every row, so the ranks don't compare like with like"
    return f"{by_all} on every row; {by_some} on some"


def _rank_notes(sections: list[Section]) -> Iterator[str]:
    ranks = [line[0] for section in sections for line in section.rows]
    if any("–" in rank.text for rank in ranks):
        yield "A range of ranks spans the rows that a paired test at the 5% level can't tell from this one."
    if _UNRELIABLE in ranks:
        yield "An unreliable row has no rank: its model does not fit the data, or the attacks did not work."
    if BLANK in ranks:
        yield "A row with no attack, or one missing, has no rank: its worst case so far would flatter it."
