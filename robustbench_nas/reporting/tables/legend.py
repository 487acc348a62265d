"""Wording numbers as cells, and gathering the notes that those cells need."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from string import ascii_lowercase

from robustbench_nas.core.manifest import SweepPoint
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.text import counted
from robustbench_nas.reporting.results.model_groups import Setting
from robustbench_nas.reporting.results.statistic import Statistic, distinct
from robustbench_nas.reporting.tables.text_table import Cell, QuietWarning, Score

BLANK = Cell("-")
_LONGEST_FAILURE = 200


def heading(setting: Setting, *, with_eps: bool = True) -> str:
    images = f", {counted(setting.images, 'test image')}" if setting.images else ""
    threat = setting.threat
    return f"{setting.dataset}, {setting.threats if with_eps else threat.qualified(threat.norm)}{images}"


def percent_decimals(setting: Setting) -> int:
    """Returns how many decimals to print: enough to show one image in 10,000."""
    return 2 if (setting.images or 0) > 1000 else 1


def _letters(index: int) -> str:
    """Counts from a to z, then aa, ab and so on."""
    rest, last = divmod(index, len(ascii_lowercase))
    return (_letters(rest - 1) if rest else "") + ascii_lowercase[last]


def _explain(label: str, rows_by_message: dict[str, list[str]]) -> str:
    """Writes one note, however many rows share it. A message with one row's details names that row."""
    message, rows = next(iter(rows_by_message.items()))
    if len(rows_by_message) == 1:
        return f"{label}: {message}"
    return f"{label} (for example, {rows[0]}): {message}"


class Legend:
    """Writes one table's cells, and remembers what they leave to be explained."""

    def __init__(self) -> None:
        self._letters: dict[str, str] = {}
        self._warnings: dict[str, dict[str, list[str]]] = {}
        self._failures: dict[str, dict[str, list[str]]] = {}
        self._loud: set[str] = set()
        self._has_spread = False
        self._has_partial = False

    def mark(self, code: str) -> str:
        return "!" + self._letter(code)

    def _letter(self, code: str) -> str:
        return self._letters.setdefault(code, _letters(len(self._letters)))

    def marks(self, row: str, warnings: Iterable[ResultWarning]) -> str:
        letters = set()
        for warning in distinct(warnings):
            letters.add(self._letter(warning.code))
            self._warnings.setdefault(warning.code, {}).setdefault(warning.message, []).append(row)
        return "!" + ",".join(sorted(letters)) if letters else ""

    def number(self, row: str, statistic: Statistic, scale: float, decimals: int, unit: str = "") -> str:
        for gap in statistic.missing:
            if gap.message:
                cut = gap.message[:_LONGEST_FAILURE] + "..." * (len(gap.message) > _LONGEST_FAILURE)
                self._failures.setdefault(gap.status, {}).setdefault(cut, []).append(row)
        if statistic.mean is None:
            return statistic.status
        text = f"{statistic.mean * scale:.{decimals}f}"
        if statistic.sd is not None:
            self._has_spread = True
            text += f"±{statistic.sd * scale:.{decimals}f}"
        if statistic.missing:
            self._has_partial = True
            return f"{text}{unit} ({statistic.seeds}/{statistic.planned})"
        return text + unit

    def line(self, cells: Iterable[Cell], unreliable: Collection[str]) -> list[Cell]:
        """Makes a row's cells loud, with the codes for which it is `unreliable`, if there are any."""
        self._loud.update(unreliable)
        return [replace(cell, is_loud=True) if unreliable and cell.marks else cell for cell in cells]

    def _explained(self) -> list[QuietWarning]:
        return [
            QuietWarning(self.mark(code), code, _explain(f"{self.mark(code)} {code}", found))
            for code, found in self._warnings.items()
        ]

    def quiet(self) -> tuple[QuietWarning, ...]:
        return tuple(warning for warning in self._explained() if warning.code not in self._loud)

    def warnings(self) -> list[str]:
        return [
            *(warning.note for warning in self._explained() if warning.code in self._loud),
            *(_explain(status.capitalize(), found) for status, found in self._failures.items()),
        ]

    def notes(self) -> list[str]:
        notes = []
        if self._has_spread:
            notes.append("Means over seeds, ± the standard deviation between seeds.")
        if self._has_partial:
            notes.append("(k/n): only k of the n seeds are done, and the result covers those alone.")
        return notes


@dataclass(frozen=True)
class RowWriter:
    """Words the numbers and warnings of one row, and tells the legend which row they belong to."""

    legend: Legend
    name: str
    setting: Setting
    sweep: SweepPoint | None = None

    def marks(self, warnings: Iterable[ResultWarning]) -> str:
        return self.legend.marks(self.name, warnings)

    def number(self, statistic: Statistic, scale: float, decimals: int, unit: str = "") -> str:
        return self.legend.number(self.name, statistic, scale, decimals, unit)

    def percent(self, statistic: Statistic) -> str:
        return self.number(statistic, 100, percent_decimals(self.setting))

    def score(self, accuracy: Statistic) -> Score | None:
        """Rounds the accuracy as it is shown, so that cells which read the same are equally good."""
        if accuracy.mean is None:
            return None
        return Score(round(100 * accuracy.mean, percent_decimals(self.setting)), (self.setting, self.sweep))
