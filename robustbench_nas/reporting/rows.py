"""Finding one of a leaderboard's rows, and one of its models, as a user names them."""

from pathlib import Path

from robustbench_nas.core.errors import InputError
from robustbench_nas.reporting.results.leaderboard import LeaderboardRow
from robustbench_nas.reporting.results.model_groups import Setting
from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.tables.legend import heading
from robustbench_nas.store.run_folder import RunFolder

_LISTED = 40


def find_row(report: RunResults, row: int | str | None) -> tuple[Setting, LeaderboardRow]:
    """Finds a row by its place, or by its name: "network + defense", or either if that is enough."""
    rows = [
        (ranking.setting, entry.model_copy(update={"network": network}))
        for ranking in report.leaderboard
        for entry, network in zip(ranking.rows, ranking.networks(), strict=True)
    ]
    wanted = _plain(str(row))
    if row is None:
        found = rows
    elif wanted.isdecimal():
        found = rows[int(wanted) - 1 : int(wanted)]
    else:
        found = [one for one in rows if wanted in map(_plain, (one[1].name, one[1].network, one[1].defense))]
    if len(found) == 1:
        return found[0]
    lines = [
        f"{number:4}  {entry.name}: {heading(setting)}"
        for number, (setting, entry) in enumerate(rows, start=1)
        if not found or (setting, entry) in found
    ]
    raise InputError(
        "\n".join([f"Choose a row by its name, or by its number from 1 to {len(rows)}.", *lines[:_LISTED]])
    )


def model_key(entry: LeaderboardRow, seed: int | None) -> str:
    if seed is None:
        return entry.models[0]
    if seed not in entry.model_by_seed:
        seeds = list(entry.model_by_seed)
        counted = len(seeds) > 1 and seeds == list(range(len(seeds)))
        named = f"0 to {seeds[-1]}" if counted else ", ".join(map(str, seeds))
        raise InputError(f"That row has seeds {named}, not {seed}.")
    return entry.model_by_seed[seed]


def model_file(report: RunResults, run: RunFolder, row: int | str | None, seed: int | None) -> Path:
    entry = find_row(report, row)[1]
    key = model_key(entry, seed)
    if run.stage(key).record() is None:
        raise InputError(f"{entry.name} has no finished model. Run the command that made {run.root} again.")
    if not (file := run.stage(key).model_file).exists():
        raise InputError(f"{entry.network} came with its own weights, so the run folder has no copy of it.")
    return file


def _plain(name: str) -> str:
    return "".join(name.split()).casefold()
