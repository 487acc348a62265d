"""The kinds of table. Each chooses its columns and arranges its rows, for every format at once."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain

from robustbench_nas.core.published import PublishedRow
from robustbench_nas.core.text import counted
from robustbench_nas.reporting.results.costs import unlike_costs
from robustbench_nas.reporting.results.run_results import RunInfo
from robustbench_nas.reporting.results.standings import Standing
from robustbench_nas.reporting.results.tables import MeasuredRow, RowGroup, TableResult
from robustbench_nas.reporting.tables import columns
from robustbench_nas.reporting.tables.column import Column, Fields
from robustbench_nas.reporting.tables.legend import BLANK, Legend, RowWriter, heading
from robustbench_nas.reporting.tables.loss_gaps import loss_gaps
from robustbench_nas.reporting.tables.text_table import Cell, Header, Section, TextTable

Columns = list[Column[MeasuredRow]]


class Layout(ABC):
    """By default a row of results is a line of the table, and published lines follow the measured ones."""

    def __init__(self, table: TableResult) -> None:
        self.table, self.network = table, columns.network(self.network_name)

    def network_name(self, row: MeasuredRow) -> str:
        return columns.with_source(row)

    @abstractmethod
    def shown(self) -> Columns:
        """Returns the columns that people read."""

    @abstractmethod
    def exported(self) -> Columns:
        """Returns the columns that a spreadsheet gets after those that name the row."""

    @abstractmethod
    def notes(self) -> Iterator[str]: ...

    def headers(self) -> list[Header]:
        return [column.header for column in self.shown()]

    def measured_heading(self, group: RowGroup) -> str:
        return heading(group.setting)

    def published_heading(self, row: PublishedRow) -> str:
        return f"{row.dataset}, {row.threat}" if row.threat else row.dataset

    def lines(self, group: RowGroup, legend: Legend) -> list[list[Cell]]:
        shown = self.shown()
        return [
            legend.line((column.cell(row, writer) for column in shown), row.unreliable)
            for row, writer in self._rows(group, legend)
        ]

    def measured_sections(self, legend: Legend) -> list[Section]:
        lines: dict[tuple[str, str], list[list[Cell]]] = {}
        for group in self.table.measured:
            section = lines.setdefault((self.measured_heading(group), group.setting.test_set), [])
            section += self.lines(group, legend)
        return [Section(f"Measured: {title}", rows) for (title, _), rows in lines.items()]

    def published_sections(self) -> list[Section]:
        lines: dict[str, list[list[Cell]]] = {}
        for row in self.table.published.rows if self.table.published else ():
            cells = [column.published_cell(row) for column in self.shown()]
            lines.setdefault(self.published_heading(row), []).append(cells)
        return [Section(f"Published: {title}", rows) for title, rows in lines.items()]

    def published_fields(self, row: PublishedRow) -> Fields:
        return _published_fields(row, self.exported())

    def _rows(self, group: RowGroup, legend: Legend) -> Iterator[tuple[MeasuredRow, RowWriter]]:
        for row in group.rows:
            yield row, RowWriter(legend, self._name(row), group.setting, row.sweep)

    def _name(self, row: MeasuredRow) -> str:
        return f"{self.network_name(row)} + {row.defense}"

    def _sweep(self) -> Columns:
        return [columns.sweep(self.table.sweep_name)] if self.table.sweep_name else []

    def _attacks(self) -> Columns:
        return [
            columns.attack(name, self.table) for name in (*self.table.columns, *self.table.quoted_columns)
        ]

    def _minimum(self) -> Columns:
        return [columns.MINIMUM] if self.table.show_minimum else []


def _published_fields(row: PublishedRow, chosen: Columns) -> Fields:
    return {name: value for column in chosen for name, value in column.published_fields(row).items()}


class AttacksLayout(Layout):
    """A column for each attack."""

    def shown(self) -> Columns:
        published = self.table.published.rows if self.table.published else ()
        is_searched = any(row.search_cost for row in self.table.rows) or any(
            row.search_cost or row.search_method for row in published
        )
        silent = [
            *(() if is_searched else columns.COSTS[-2:]),
            *(one for one in columns.SHARED_COSTS if not any(map(one.has_a_number, self.table.rows))),
        ]
        return [
            self.network,
            columns.DEFENSE,
            *(column for column in self.exported() if column not in silent),
        ]

    def exported(self) -> Columns:
        accuracies = [
            columns.CLEAN,
            *self._attacks(),
            *self._minimum(),
            *[columns.PROVED] * self.table.has_proofs,
            *columns.BALANCED * self._is_unequal,
        ]
        loss = [columns.HELD_OUT_LOSS] if self.table.show_loss else []
        return [*self._sweep(), *accuracies, *loss, *columns.COSTS * self.table.show_cost]

    @property
    def _is_unequal(self) -> bool:
        return any(row.balanced_clean for row in self.table.rows)

    def measured_heading(self, group: RowGroup) -> str:
        # A sweep of eps shows it in a column, so that its rows can share one heading.
        swept = all(row.sweep and row.sweep.value == group.setting.threat.eps for row in group.rows)
        return heading(group.setting, with_eps=not swept)

    def notes(self) -> Iterator[str]:
        yield "Accuracy in percent."
        if self.table.has_proofs:
            yield columns.PROVED_NOTE
        if self._is_unequal:
            yield "The classes are unequal. Balanced results are means over them."
        if self.table.show_minimum:
            yield "Min is the lowest of a row's attacks. The leaderboard has the worst case per image."
        if self.table.show_loss:
            yield "Held-out loss is the cross-entropy under PGD, on images that the final training left out."
            yield from filter(None, (loss_gaps(group.rows, self._name) for group in self.table.measured))
        rows = self.table.rows
        if any(row.transfer_source for row in rows):
            yield (
                "Black-box images were made on the network in brackets; "
                "a copy is the same network, trained independently."
            )
        hardware = sorted({name for row in rows if row.search_cost for name in row.search_cost.hardware})
        if self.table.show_cost and hardware:
            yield f"Measured search cost is the wall time of one search on {'; '.join(hardware)}."


class CrossLayout(Layout):
    """Lays networks down and defenses across. A spreadsheet still gets a line for each pair."""

    def shown(self) -> Columns:
        return [self.network, columns.WORST_CASE]

    def exported(self) -> Columns:
        return [
            *self._sweep(),
            columns.CLEAN,
            columns.WORST_CASE,
            *self._minimum(),
            *[columns.PROVED] * self.table.has_proofs,
            *columns.SHARED_COSTS * self.table.show_cost,
        ]

    def headers(self) -> list[Header]:
        return [
            self.network.header,
            *(Header(defense, block="defenses") for defense in self._defenses()),
            *[Header("Mean effect", block="effect")] * self._has_effects,
            *(column.header for column in self._costs()),
        ]

    @property
    def _has_effects(self) -> bool:
        return any(group.standings.networks for group in self.table.measured)

    def _costs(self) -> Columns:
        """Training times differ along a line, and the leaderboard has them."""
        size = columns.SHARED_COSTS[0]
        return [size] if self.table.show_cost and any(map(size.has_a_number, self.table.rows)) else []

    def lines(self, group: RowGroup, legend: Legend) -> list[list[Cell]]:
        _, accuracies = self.shown()
        lines: dict[tuple[str, int], dict[str, Cell]] = {}
        ends: dict[tuple[str, int], list[Cell]] = {}
        repeats: Counter[tuple[str, str]] = Counter()
        shown_costs, defenses, has_effects = self._costs(), self._defenses(), self._has_effects
        of_networks, of_defenses = _effects(group.standings.networks), _effects(group.standings.defenses)
        for row, writer in self._rows(group, legend):
            # Rows with the same names get a line each, or one would hide the other.
            network = self.network_name(row)
            repeats[network, row.defense] += 1
            line = lines.setdefault(place := (network, repeats[network, row.defense]), {})
            (line[row.defense],) = legend.line([accuracies.cell(row, writer)], row.unreliable)
            end = [of_networks.get(row.network, BLANK)] * has_effects
            end += (column.cell(row, writer) for column in shown_costs)
            # What differs along a line has no one value to show.
            ends[place] = [
                new if new == old else BLANK for new, old in zip(end, ends.get(place, end), strict=True)
            ]
        body = [
            [Cell(place[0]), *(line.get(defense, BLANK) for defense in defenses), *ends[place]]
            for place, line in lines.items()
        ]
        last = [Cell("Mean effect"), *(of_defenses.get(defense, BLANK) for defense in defenses), BLANK]
        return [*body, last + [BLANK] * len(shown_costs)] if of_defenses else body

    def published_sections(self) -> list[Section]:
        return []  # A paper's row gives no worst case per image to put in a cell.

    def notes(self) -> Iterator[str]:
        attacks = self._listed(self.table.columns)
        yield f"Clean / worst-case accuracy in percent. The worst case is per image, over: {attacks}."
        if self._has_effects:
            yield (
                "A mean effect is how many points the worst cases of a network or a defense lie above the "
                "average, with its paired 95% margin, which with one seed covers only the choice of images. "
                "It counts their attacks in all tables. "
                "Only defenses with a result for every network count."
            )
        if self.table.has_proofs:
            yield f"A third result is the proved accuracy. {columns.PROVED_NOTE}"
        for row in self.table.rows:
            if len(row.attacks) < len(self.table.columns):
                yield f"{self._name(row)} did not face them all. It faced: {self._listed(row.attacks)}."

    def _defenses(self) -> list[str]:
        return list(dict.fromkeys(row.defense for row in self.table.rows))

    def _listed(self, attacks: Iterable[str]) -> str:
        return ", ".join(columns.attack_title(name, self.table) for name in attacks) or "no attack"


def _effects(standings: Iterable[Standing]) -> dict[str, Cell]:
    return {
        one.name: Cell(f"{100 * one.effect:+.1f} (±{100 * (one.interval[1] - one.effect):.1f})")
        for one in standings
    }


class TimeLayout(Layout):
    """How long training and attacks took. A spreadsheet gets the accuracies too."""

    def network_name(self, row: MeasuredRow) -> str:
        """Names the network with its place in a sweep, for which this table has no column."""
        return row.label

    def shown(self) -> Columns:
        epoch, *attacks = self._times()
        return [self.network, columns.DEFENSE, epoch, columns.epoch_ratio(self.table), *attacks]

    def exported(self) -> Columns:
        return [*self._sweep(), columns.CLEAN, *self._attacks(), *self._times(), *self._minimum()]

    def published_heading(self, row: PublishedRow) -> str:
        return f"{row.dataset}, on the authors' hardware"

    def published_fields(self, row: PublishedRow) -> Fields:
        # Here a paper's results for the attacks are seconds, and must not land among the accuracies.
        return _published_fields(row, [columns.CLEAN, *self._times()])

    def notes(self) -> Iterator[str]:
        yield "Seconds. An epoch is timed without its held-out check, and the ratio is to the first row's."
        yield "An attack's time is for 100 images, without loading the model or scoring them."
        yield "Stages that run at once slow each other: for results to publish, use --workers 1."

    def _times(self) -> Columns:
        names = (*self.table.columns, *self.table.quoted_columns)
        return [columns.EPOCH_TIME, *(columns.attack_time(name, self.table) for name in names)]


_LAYOUTS: dict[str, type[Layout]] = {"attacks": AttacksLayout, "cross": CrossLayout, "time": TimeLayout}


def layout_of(table: TableResult) -> Layout:
    return _LAYOUTS[table.layout](table)


def text_table(table: TableResult, run: RunInfo) -> TextTable:
    layout, legend = layout_of(table), Legend()
    sections = [*layout.measured_sections(legend), *layout.published_sections()]
    unlike = (unlike_costs([(row.name, row) for row in group.rows]) for group in table.measured)
    unfair = () if table.layout == "time" else chain.from_iterable(unlike)
    notes = [*layout.notes(), *dict.fromkeys([*unfair, *_choices(table)]), *legend.notes()]
    if table.published:
        notes += [f"Published rows: {table.published.source}.", *table.published.footnotes]
    return TextTable(
        table.title,
        layout.headers(),
        sections,
        run.reduced,
        legend.warnings(),
        notes,
        table.name,
        table.caption,
        table.latex_caption,
        legend.quiet(),
    )


def _choices(table: TableResult) -> Iterator[str]:
    for group, row in ((one, row) for one in table.measured for row in one.rows):
        if selection := row.selection:
            images = selection.candidates[selection.winner].images
            where = f" on {group.setting.dataset}, {group.setting.threat}," * (len(table.measured) > 1)
            yield (
                f"{row.label} + {row.defense}{where} has {selection.winner}, the best of "
                f"{counted(len(selection.candidates), 'candidate')} on {images:,} held-out training images."
            )
