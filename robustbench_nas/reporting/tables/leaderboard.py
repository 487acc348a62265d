"""The leaderboard, laid out for reading."""

from collections import Counter
from collections.abc import Callable, Iterator

from robustbench_nas.reporting.results.leaderboard import LeaderboardRow, Ranking
from robustbench_nas.reporting.results.model_groups import Setting
from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.results.statistic import Statistic
from robustbench_nas.reporting.tables.column import Column, Fields, StatisticColumn
from robustbench_nas.reporting.tables.columns import Defense
from robustbench_nas.reporting.tables.legend import (
    BLANK,
    Legend,
    RowWriter,
    counted,
    heading,
    percent_decimals,
)
from robustbench_nas.reporting.tables.text_table import Cell, Header, Section, TextTable


class _Rank(Column[LeaderboardRow]):
    header = Header("Rank", numeric=False)
    field_names = ("rank", "tied_with_above", "best_rank", "worst_rank")

    def cell(self, row: LeaderboardRow, writer: RowWriter) -> Cell:
        return Cell("–".join(map(str, dict.fromkeys(row.rank_range)))) if row.rank_range else BLANK

    def fields(self, row: LeaderboardRow) -> Fields:
        values = (row.rank, row.tied_with_above, *(row.rank_range or ()))
        return dict(zip(self.field_names, values, strict=False))


class _Network(Column[LeaderboardRow]):
    header = Header("Network", numeric=False)
    field_names = ("network",)

    def cell(self, row: LeaderboardRow, writer: RowWriter) -> Cell:
        return Cell(row.network, writer.marks(row.warnings))

    def fields(self, row: LeaderboardRow) -> Fields:
        return {"network": row.network}


class _Accuracy(StatisticColumn[LeaderboardRow]):
    def __init__(self, title: str, pick: Callable[[LeaderboardRow], Statistic]) -> None:
        super().__init__(Header(title, block="figures"))
        self._pick = pick

    def statistic(self, row: LeaderboardRow) -> Statistic:
        return self._pick(row)

    def worded(self, statistic: Statistic, writer: RowWriter) -> Cell:
        return Cell(writer.percent(statistic), score=writer.score(statistic))


class _Interval(Column[LeaderboardRow]):
    header = Header("95% interval", block="figures")
    field_names = ("95% low (%)", "95% high (%)")

    def cell(self, row: LeaderboardRow, writer: RowWriter) -> Cell:
        if row.interval is None:
            return BLANK
        return Cell("–".join(f"{100 * end:.{percent_decimals(writer.setting)}f}" for end in row.interval))

    def fields(self, row: LeaderboardRow) -> Fields:
        ends = zip(self.field_names, row.interval or (), strict=False)
        return {name: round(100 * end, 6) for name, end in ends}


COLUMNS: list[Column[LeaderboardRow]] = [
    _Rank(),
    _Network(),
    Defense(),
    _Accuracy("Clean", lambda row: row.clean),
    _Accuracy("Worst case", lambda row: row.worst_case),
    _Interval(),
]


def leaderboard_table(report: RunResults) -> TextTable:
    legend = Legend()
    sections = [_section(ranking, legend) for ranking in report.leaderboard]
    notes = [*_method_notes(report.leaderboard), *_rank_notes(sections), *legend.notes()]
    headers = [column.header for column in COLUMNS]
    return TextTable(
        "Leaderboard", headers, sections, report.run.reduced, legend.warnings(), notes, name="leaderboard"
    )


def leaderboard_top(report: RunResults, most_rows: int, most_rankings: int) -> TextTable:
    """The top of the longest rankings. Warnings and gaps are named in brief, those of every row included."""
    longest = sorted(report.leaderboard, key=lambda ranking: -len(ranking.rows))[:most_rankings]
    shares: dict[Setting, int] = {}
    for ranking in reversed(longest):  # A short ranking leaves its spare lines to the longer ones.
        even = (most_rows - sum(shares.values())) // (len(longest) - len(shares))
        shares[ranking.setting] = min(len(ranking.rows), even)
    legend, sections = Legend(), []
    for ranking in (ranking for ranking in report.leaderboard if ranking.setting in shares):
        section, share = _section(ranking, legend), shares[ranking.setting]
        cut = f"; the top {share} of {len(ranking.rows):,} rows" * (len(ranking.rows) > share)
        sections.append(Section(section.heading + cut, section.rows[:share]))
    notes = ["Accuracy in percent; the worst case is per image.", *_rank_notes(sections)]
    alerts = list(_brief_alerts(report.leaderboard, legend))
    if left_out := len(report.leaderboard) - len(longest):
        notes.append(f"Not shown: {counted(left_out, 'more ranking')}.")
    headers = [column.header for column in COLUMNS]
    return TextTable("Leaderboard", headers, sections, report.run.reduced, alerts, notes + legend.notes())


def _brief_alerts(rankings: tuple[Ranking, ...], legend: Legend) -> Iterator[str]:
    rows = [row for ranking in rankings for row in ranking.rows]
    codes = Counter(code for row in rows for code in dict.fromkeys(warning.code for warning in row.warnings))
    if codes:
        listed = (f"{legend.mark(code)} {code} ({counted(count, 'row')})" for code, count in codes.items())
        yield f"Warnings: {', '.join(listed)}."
    gaps = Counter(row.worst_case.status for row in rows if row.worst_case.missing)
    if gaps:
        listed = (f"{counted(count, 'row')} {status}" for status, count in gaps.items())
        yield f"Seeds or attacks are missing: {', '.join(listed)}."
    if any(len({frozenset(row.attacks) for row in ranking.rows if row.rank}) > 1 for ranking in rankings):
        yield "Not every row faced the same attacks."


def _section(ranking: Ranking, legend: Legend) -> Section:
    lines = []
    for row, network in zip(ranking.rows, ranking.networks(), strict=True):
        named = row.model_copy(update={"network": network})
        writer = RowWriter(legend, named.name, ranking.setting)
        lines.append([column.cell(named, writer) for column in COLUMNS])
    return Section(heading(ranking.setting), lines)


def _method_notes(rankings: tuple[Ranking, ...]) -> Iterator[str]:
    yield "Accuracy in percent. In the worst case, an image counts only if it survives every attack."
    for ranking in rankings:
        if attacks := _attacks_faced(ranking):
            yield f"Attacks on {ranking.setting.dataset}, {ranking.setting.threat}: {attacks}."
    seeds = sorted({entry.worst_case.seeds for ranking in rankings for entry in ranking.rows} - {0})
    if seeds == [1]:
        yield "One seed: intervals and ties allow for the test images, but not for luck in training."
    elif seeds:
        counts = str(seeds[0]) if len(seeds) == 1 else f"{seeds[0]} to {seeds[-1]}"
        yield f"{counts} seeds a row: intervals and ties allow for the test images and for the seeds."


def _attacks_faced(ranking: Ranking) -> str:
    ranked = [entry for entry in ranking.rows if entry.rank]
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
    if BLANK in ranks:
        yield "A row with no attack, or one missing, has no rank: its worst case so far would flatter it."
