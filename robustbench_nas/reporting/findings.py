"""The sentences that open a report: what leads, by how much, and what is a tie."""

from collections import Counter
from collections.abc import Iterator, Sequence
from operator import itemgetter
from typing import NamedTuple

from robustbench_nas.core.text import counted
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.reporting.results.costs import unlike_costs
from robustbench_nas.reporting.results.leaderboard import LeaderboardRow
from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.results.standings import Gap, Standing
from robustbench_nas.reporting.results.tables import RowGroup, TableResult
from robustbench_nas.reporting.tables.legend import heading

_MOST_FINDINGS, _MOST_NAMES = 6, 3
_OVERFITTED = {Code.TRAINING_COLLAPSED, Code.TRAINING_CHECK_FOOLED}


class Finding(NamedTuple):
    subject: str
    claims: list[str]
    doubts: list[str]

    def __str__(self) -> str:
        return f"{self.subject}. {' '.join([*self.claims, *self.doubts])}"


def findings_of(report: RunResults) -> list[Finding]:
    return [
        Finding(_subject(table, group, len(report.tables)), [*_claims(table, group)], [*_doubts(group)])
        for table, group in _telling(report)[:_MOST_FINDINGS]
    ]


def _telling(report: RunResults) -> list[tuple[TableResult, RowGroup]]:
    """Each table's first group comes before any second. One whose models are all in another adds nothing."""
    groups = [(table, group) for table in report.tables for group in table.measured if group.standings.rows]
    models = [{(group.setting, key) for row in group.compared for key in row.models} for _, group in groups]
    turns, own = Counter[str](), []
    for number, (table, group) in enumerate(groups):
        is_said = models[number] in models[:number] or any(models[number] < other for other in models)
        if table.expected_order or group.standings.networks or not is_said:
            turns[table.name] += 1
            own.append((turns[table.name], table, group))
    return [(table, group) for _, table, group in sorted(own, key=itemgetter(0))]


def reservations(report: RunResults) -> Iterator[str]:
    """Yields what holds for all findings."""
    rows = [row for ranking in report.leaderboard for row in ranking.rows]
    if unreliable := sum(bool(row.unreliable) for row in rows):
        yield f"Left out as unreliable: {counted(unreliable, 'row')}."
    if unfinished := sum(not (row.unreliable or row.rank_range) for row in rows):
        yield f"Left out for want of results: {counted(unfinished, 'row')}."
    if (more := len(_telling(report)) - _MOST_FINDINGS) > 0:
        yield f"The tables have {counted(more, 'further comparison')}."
    yield (
        "Accuracies are worst cases per image over all of a model's attacks, with 95% intervals. "
        "A stronger attack may lower them. "
        "A tie is a gap that a paired test at the 5% level cannot tell from chance."
    )


def _subject(table: TableResult, group: RowGroup, tables: int) -> str:
    return (f"{table.short_title}: " if tables > 1 else "") + heading(group.setting)


def _claims(table: TableResult, group: RowGroup) -> Iterator[str]:
    standings, best = group.standings, group.standings.rows[0]
    result = f"{best.mean:.1%} ({100 * best.interval[0]:.1f} to {100 * best.interval[1]:.1f})"
    if len(standings.rows) == 1:
        yield f"{best.name} keeps {result} under attack."
    else:
        yield f"{best.name} leads with {result}{_margin(standings.rows)}."
    # One search shows what its network is worth, and not what its strategy is.
    searched = "searched network" if any(len(row.searches) == 1 for row in group.compared) else "strategy"
    if standings.searched:
        yield f"The best {searched} is {standings.searched[0].name}{_margin(standings.searched)}."
    for kind, means in (
        (searched if all(row.search_cost for row in group.rows) else "network", standings.networks),
        ("defense", standings.defenses),
    ):
        if means:
            yield f"The best {kind} on average is {means[0].name}{_margin(means)}."
    if standings.left_out:
        yield f"Those averages leave out {_listed(standings.left_out)}, which some networks lack."
    if len(table.expected_order) > 1:
        yield _verdict(table.expected_order, standings.expected)


def _margin(ranked: Sequence[Standing]) -> str:
    (best, *others), parts = ranked, []
    if ties := [one.name for one in others if not one.is_behind]:
        parts.append(f"in a tie with {_first_few(ties)}")
    if beaten := next((one for one in others if one.is_behind), None):
        parts.append(f"clearly ahead of {beaten.name}, by {100 * (best.mean - beaten.mean):.1f} points")
    return ", " + ", and ".join(parts)


def _verdict(order: Sequence[str], gaps: Sequence[Gap]) -> str:
    expected = f"The expected order, {' > '.join(order)},"
    if not gaps:
        return f"{expected} cannot be checked without one result for each."
    if upsets := [gap for gap in gaps if gap.is_clear and gap.lead < 0]:
        found = [f"{gap.worse} beats {gap.better} by {-100 * gap.lead:.1f} points" for gap in upsets]
        return f"{expected} does not hold here: {_listed(found)}."
    if not (ties := [gap for gap in gaps if not gap.is_clear]):
        return f"{expected} holds."
    found = (
        ["they all tie"]
        if len(ties) == len(gaps)
        else [f"{gap.better} ties with {gap.worse}" for gap in ties]
    )
    return f"{expected} is neither shown nor refuted: {_listed(found)}."


def _doubts(group: RowGroup) -> Iterator[str]:
    if partial := sum(bool(row.worst_case.missing) for row in group.compared):
        yield f"Some seeds failed or are unfinished in {counted(partial, 'row')}, and are left out."
    if len(group.standings.rows) > 1:
        yield from _doubts_of_leads(group.compared)


def _doubts_of_leads(rows: Sequence[LeaderboardRow]) -> Iterator[str]:
    single = {
        "search": any(len(row.searches) == 1 for row in rows),
        "training": any(row.training_seconds and row.worst_case.seeds == 1 for row in rows),
    }
    if kinds := [f"one {kind}" for kind, is_single in single.items() if is_single]:
        yield f"With {_listed(kinds)} for a row, even a clear lead may be the luck of its seed."
    if overfitted := [row.name for row in rows if any(one.code in _OVERFITTED for one in row.warnings)]:
        yield f"Catastrophic overfitting struck {_first_few(overfitted)}, which may explain a gap."
    if len({frozenset(row.attacks) for row in rows}) > 1:
        yield "Some rows faced more attacks than others."
    yield from unlike_costs([(row.name, row) for row in rows])


def _first_few(names: Sequence[str]) -> str:
    more = [f"{len(names) - _MOST_NAMES} more"] * (len(names) > _MOST_NAMES)
    return _listed([*names[:_MOST_NAMES], *more])


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
