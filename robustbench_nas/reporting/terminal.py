"""Printing a report."""

import shlex
from collections.abc import Callable

from rich.console import Console
from rich.text import Text

from robustbench_nas.core.results import SearchResult
from robustbench_nas.core.text import counted, printable
from robustbench_nas.reporting.details.wording import detail_text
from robustbench_nas.reporting.formats.console import print_table
from robustbench_nas.reporting.genotypes import in_words
from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.tables.layouts import text_table
from robustbench_nas.reporting.tables.leaderboard import leaderboard_table, leaderboard_top
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder

_SUMMARY_ROWS = 16
_SUMMARY_RANKINGS = 4
_CLEAREST = 6


def print_tables(report: RunResults, console: Console) -> None:
    for table in report.tables:
        print_table(text_table(table, report.run), console)
    print_details(report, console)


def print_details(report: RunResults, console: Console, is_wanted: Callable[[str], bool] = bool) -> None:
    for table in report.details:
        if is_wanted(table.name):
            print_table(detail_text(table, report.run), console)


def print_search(stage: StageFolder, console: Console) -> None:
    """Prints the network that was found, and the options whose effects stand out from the noise."""
    record = stage.record()
    assert record is not None and isinstance(record.result, SearchResult)
    search = record.result
    lines = [
        f"\nFound, after {counted(len(search.trials), 'trial')}:",
        *(f"  {line}" for line in in_words(search.genotype)),
    ]
    clear = sorted(
        (one for one in search.effects if abs(one.mean) > 2 * one.sd), key=lambda one: -abs(one.mean)
    )
    lines.append("The clearest effects, in points of reward:" if clear else "No option's effect stands out.")
    lines += (
        f"  {one.decision}: {one.option}  {100 * one.mean:+.2g} ± {200 * one.sd:.2g}"
        for one in clear[:_CLEAREST]
    )
    lines.append(f"All effects, and figures: rbnas report {shlex.quote(str(stage.path.parents[1]))}")
    console.print(Text(printable("\n".join(lines))), soft_wrap=True)


def print_winner(stage: StageFolder, console: Console, *, is_plain: bool) -> None:
    """Ends a race: how each entrant did, the winner's lead, and its file. A plain one had no search."""
    if not ((record := stage.record()) and (race := getattr(record.result, "selection", None))):
        return
    found = {name: one.robust for name, one in race.candidates.items() if one.robust is not None}
    trainings = "short trainings" + " of equal time" * is_plain
    best, images = found[race.winner], race.candidates[race.winner].images
    sequel = (
        "was then trained with the rest of the time"
        if stage.trial_keys()
        else "keeps the model of its trial, as no time was left for a longer training"
    )
    lines = [
        f"\nRobust accuracy on {images:,} held-out images, after {trainings}:",
        *(
            f"  {found[name]:6.1%}  {name}"
            + f"  ({100 * (best - found[name]):.1f} behind)" * (name != race.winner)
            for name in sorted(found, key=lambda name: (name != race.winner, -found[name]))
        ),
        f"The winner, {race.winner}, {sequel}.",
        *["Only known networks raced. To search onward from the leader, set search.trials."] * is_plain,
        f"Its model: {stage.model_file}",
    ]
    console.print(Text(printable("\n".join(lines))), soft_wrap=True)


def print_leaderboard(report: RunResults, console: Console) -> None:
    print_table(leaderboard_table(report), console, report.run.provenance)


def print_summary(report: RunResults, console: Console, run: RunFolder) -> None:
    """End a run in one screen: the top of the leaderboard, what to doubt, and where the rest is."""
    print_table(leaderboard_top(report, _SUMMARY_ROWS, _SUMMARY_RANKINGS), console)
    own = RunFolder(run.root, report.run.grid)
    arguments = shlex.join([str(run.root), *["--grid", report.run.grid] * run.has_several_grids()])
    lines = [
        f"\nThe report is in {own.report_folder}; start with index.html.",
        f"Every row and warning: rbnas leaderboard {arguments}",
        f"The tables: rbnas report {arguments}",
    ]
    console.print(Text(printable("\n".join(lines))), soft_wrap=True)
