"""The one shape that every table of details has."""

from pydantic import Field

from robustbench_nas.core.results import ResultWarning, Unit
from robustbench_nas.core.values import Frozen
from robustbench_nas.reporting.results.statistic import Statistic


class Quantity(Frozen):
    """A column."""

    title: str
    unit: Unit = "percent"
    shown: bool = True
    """The others are in CSV and JSON alone."""


class Curve(Frozen):
    x: tuple[float, ...]
    y: tuple[float, ...]
    checks: tuple[tuple[float, float], ...] = ()
    """The points that another method measured."""
    upper: tuple[float, ...] = Field((), exclude_if=lambda values: not values)
    """If `y` is only a lower bound, the upper one."""


class DetailRow(Frozen):
    section: str
    name: str
    values: dict[str, Statistic]
    """The values, by the titles of their columns."""
    warnings: tuple[ResultWarning, ...] = ()
    curve: Curve | None = None
    confusion: tuple[tuple[int, ...], ...] | None = None
    """How many attacked images of each class got each answer."""
    class_names: tuple[str, ...] = Field((), exclude_if=lambda names: not names)
    only_images: tuple[int, ...] | None = None
    """The images that no other attack broke."""


class DetailTable(Frozen):
    name: str
    title: str
    tested: str = "Model"
    """What its rows are."""
    columns: tuple[Quantity, ...]
    rows: tuple[DetailRow, ...]
    notes: tuple[str, ...]

    def sections(self) -> dict[str, list[DetailRow]]:
        found: dict[str, list[DetailRow]] = {}
        for row in self.rows:
            found.setdefault(row.section, []).append(row)
        return found
