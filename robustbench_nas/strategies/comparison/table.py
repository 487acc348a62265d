"""A table of architectures as problems: one for each column of accuracies."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from itertools import product
from pathlib import Path

import numpy as np

from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.strategies.comparison.problem import Instance, Problem
from robustbench_nas.strategies.comparison.table_file import TableFile, read_table_file

MAX_DECISION_COLUMNS = 32


def load_table(path: Path, decisions: str, columns: Sequence[str], unit: str | None) -> list[Problem]:
    """Reads a table of architectures.

    `decisions` is names or patterns between commas. No `columns` means all that aren't decisions.

    `unit` is "percent", "fraction", or None to take percent only where the numbers leave no doubt.
    """
    patterns = [pattern.strip() for pattern in decisions.split(",") if pattern.strip()]

    def is_decision(name: str) -> bool:
        return any(_matches(name, pattern) for pattern in patterns)

    try:
        table = read_table_file(path, is_decision)
        for pattern in patterns:
            if not any(_matches(name, pattern) for name in table.columns):
                raise InputError(f"no column matches {pattern!r}. {suggest(pattern, table.columns)}")
        # A column without one digit holds remarks.
        numeric = [name for name, cells in table.columns.items() if any(map(str.isdigit, "".join(cells)))]
        names = _accuracy_columns(columns, [name for name in numeric if not is_decision(name)])
        rows = _row_of_each_choice(table, _in_order(filter(is_decision, table.columns)))
        return [_problem(name, _accuracies(table, name, unit)[rows]) for name in names]
    except InputError as error:
        raise InputError(f"In {path}: {error}") from None


def _matches(name: str, pattern: str) -> bool:
    return name.lower() == pattern.lower() or fnmatchcase(name.lower(), pattern.lower())


def _in_order(labels: Iterable[str]) -> list[str]:
    """Sorts labels, so that the order of rows and columns doesn't matter. Shorter first puts 2 before 10."""
    return sorted(set(labels), key=lambda label: (len(label), label))


def _problem(name: str, values: np.ndarray) -> Problem:
    if values.min() == values.max():
        raise InputError(f"every row has the same {name!r}. Pick other columns with --column.")
    instance = Instance.of_table(values)
    return Problem(name, values.shape, lambda _: instance)


def _accuracy_columns(wanted: Sequence[str], present: list[str]) -> Sequence[str]:
    if not present:
        raise InputError(
            "no column of accuracies is left beside the decisions. Add one, or narrow --decisions."
        )
    for name in wanted:
        if name not in present:
            raise InputError(f"there is no column of accuracies called {name!r}. {suggest(name, present)}")
    return list(dict.fromkeys(wanted)) or present


def _row_of_each_choice(table: TableFile, decisions: list[str]) -> np.ndarray:
    """Returns row numbers, with one axis per decision."""
    if len(decisions) > MAX_DECISION_COLUMNS:
        raise InputError(f"{len(decisions)} decision columns are over the limit of {MAX_DECISION_COLUMNS}.")
    rows: dict[tuple[str, ...], int] = {}
    for row, labels in enumerate(zip(*(table.columns[name] for name in decisions), strict=True)):
        if "" in labels:
            empty = decisions[labels.index("")]
            raise InputError(f"line {table.lines[row]} has no {empty!r}. Fill it in, or remove the line.")
        if rows.setdefault(labels, row) != row:
            raise InputError(
                f"lines {table.lines[rows[labels]]} and {table.lines[row]} have the same "
                f"{', '.join(decisions)}. Keep one, or name every decision column with --decisions."
            )
    options = [_in_order(table.columns[name]) for name in decisions]
    shape = [len(labels) for labels in options]
    if len(rows) < math.prod(shape):
        missing = next(labels for labels in product(*options) if labels not in rows)
        uses = Counter((name, label) for name in decisions for label in table.columns[name])
        name, rarest = min(uses, key=uses.__getitem__)
        line = table.lines[table.columns[name].index(rarest)]
        raise InputError(
            f"a strategy may ask for any of the {' × '.join(map(str, shape))} combinations of options, "
            f"but there are {len(rows)} rows, and none for {dict(zip(decisions, missing, strict=True))}. "
            f"Add the missing rows, and spell each option one way; the rarest is {rarest!r} on line {line}."
        )
    return np.reshape([rows[labels] for labels in product(*options)], shape)


def _accuracies(table: TableFile, name: str, unit: str | None) -> np.ndarray:
    cells = table.columns[name]
    numbers = np.array([_number(cell if unit == "fraction" else cell.removesuffix("%")) for cell in cells])
    top = 1 if unit == "fraction" else 100
    if (wrong := np.flatnonzero(~((numbers >= 0) & (numbers <= top)))).size:
        raise InputError(
            f"line {table.lines[wrong[0]]} has {cells[wrong[0]]!r} for {name!r}, not an accuracy from 0 to "
            f"{top}. Correct it, or pick the columns of accuracies with --column."
        )
    if unit is None and numbers.max() <= 1:
        raise InputError(f"no {name!r} is above 1. Say which it is with --unit fraction or --unit percent.")
    return numbers / top


def _number(cell: str) -> float:
    try:
        # No accuracy reaches a thousand, so a comma can only be a decimal one.
        return float(cell.replace(",", "."))
    except ValueError:
        return math.nan
