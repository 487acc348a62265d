"""The leaderboard, laid out for reading."""

from collections import Counter
from collections.abc import Iterator

from robustbench_nas.reporting.cells import BLANK, Legend, heading, percent_decimals
from robustbench_nas.reporting.leaderboard import Entry, Ranking
from robustbench_nas.reporting.sheet import Cell, Column, Section, Sheet
from robustbench_nas.reporting.summary import RunResults

_COLUMNS = [
    Column("Rank", numeric=False),
    Column("Network", numeric=False),
    Column("Defense", numeric=False),
    Column("Clean", block="figures"),
    Column("Worst case", block="figures"),
    Column("95% interval", block="figures"),
]


def leaderboard_sheet(report: RunResults) -> Sheet:
    legend = Legend()
    sections = [_section(ranking, legend) for ranking in report.leaderboard]
    ranks = "".join(row[0].text for section in sections for row in section.rows)
    notes = [*_method_notes(report.leaderboard), *_rank_notes(ranks), *legend.notes()]
    return Sheet("Leaderboard", _COLUMNS, sections, report.run.reduced, legend.warnings(), notes)


def _section(ranking: Ranking, legend: Legend) -> Section:
    sharing = Counter(entry.rank for entry in ranking.rows)
    decimals = percent_decimals(ranking.setting)
    rows = []
    for position, (entry, network) in enumerate(zip(ranking.rows, ranking.networks(), strict=True), start=1):
        name = f"{network} + {entry.defense}"
        interval = "–".join(f"{100 * end:.{decimals}f}" for end in entry.interval or ())
        rows.append(
            [
                _rank_cell(entry, position, shared=sharing[entry.rank] > 1),
                Cell(network, legend.marks(name, entry.warnings)),
                Cell(entry.defense),
                Cell(legend.percent(name, entry.clean, ranking.setting)),
                Cell(legend.percent(name, entry.worst_case, ranking.setting)),
                Cell(interval) if interval else BLANK,
            ]
        )
    return Section(heading(ranking.setting), rows)


def _rank_cell(entry: Entry, position: int, shared: bool) -> Cell:
    if entry.rank is None:
        return BLANK
    overlaps = entry.tied_with_above and entry.rank == position
    return Cell(f"{entry.rank}{'=' * shared}{'~' * overlaps}")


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


def _rank_notes(ranks: str) -> Iterator[str]:
    if "=" in ranks:
        yield "Ranks with = are tied: a paired test at the 5% level can't tell the rows apart."
    if "~" in ranks:
        yield "A rank with ~ is tied with the row above, but is below the first row of that rank."
    if BLANK.text in ranks:
        yield "A row with no attack, or one missing, has no rank: its worst case so far would flatter it."
