"""A table's figures, laid out for reading."""

from collections import Counter
from collections.abc import Iterable, Iterator
from math import floor, log10

from robustbench_nas.reporting.cells import BLANK, NETWORK, Legend, heading
from robustbench_nas.reporting.contests import Setting
from robustbench_nas.reporting.published import PublishedRow
from robustbench_nas.reporting.sheet import Cell, Column, Section, Sheet
from robustbench_nas.reporting.summary import RunInfo
from robustbench_nas.reporting.tables import Group, MeasuredRow, SearchCost, TableResult
from robustbench_nas.reporting.timing_sheet import timing_layout

_COST_COLUMNS = [
    Column("Params (M)", block="cost"),
    Column("Search cost", block="cost"),
    Column("Search method", numeric=False, block="cost"),
]


def table_sheet(table: TableResult, run: RunInfo) -> Sheet:
    legend = Legend()
    lay_out = {"attacks": _attacks_layout, "cross": _cross_layout, "time": timing_layout}[table.layout]
    columns, sections, notes = lay_out(table, legend)
    notes = [*notes, *legend.notes()]
    if table.published:
        notes += [f"Published rows: {table.published.source}.", *table.published.footnotes]
    return Sheet(table.title, columns, sections, run.reduced, legend.warnings(), notes)


def column_title(column: str, table: TableResult) -> str:
    unsaid = column in table.black_box and "black-box" not in column.lower()
    return f"{column} (black-box)" if unsaid else column


def _network(row: MeasuredRow | PublishedRow) -> str:
    return f"{row.network} ({row.transfer_source})" if row.transfer_source else row.network


def _attacks_layout(table: TableResult, legend: Legend) -> tuple[list[Column], list[Section], list[str]]:
    columns = [NETWORK, Column("Defense", numeric=False)]
    columns += [Column(table.sweep_name)] if table.sweep_name else []
    columns += [Column("Clean", block="white-box")]
    columns += [
        Column(column_title(name, table), block="black-box" if name in table.black_box else "white-box")
        for name in table.columns
    ]
    columns += [Column("Min", block="white-box")] * table.show_minimum + _COST_COLUMNS * table.show_cost
    lines: dict[tuple[str, str], list[list[Cell]]] = {}
    for group in table.measured:
        # A sweep of eps shows it in a column, not in a heading for each row.
        swept = all(row.sweep and row.sweep.value == group.setting.threat.eps for row in group.rows)
        section = lines.setdefault((heading(group.setting, with_eps=not swept), group.setting.test_set), [])
        section += [_measured_cells(row, group.setting, table, legend) for row in group.rows]
    sections = [Section(f"Measured: {title}", rows) for (title, _), rows in lines.items()]
    return columns, [*sections, *_published_sections(table)], list(_attacks_notes(table))


def _attacks_notes(table: TableResult) -> Iterator[str]:
    yield "Accuracy in percent."
    if table.show_minimum:
        yield "Min is the lowest of a row's attacks. The leaderboard has the worst case per image."
    if any(row.transfer_source for row in table.rows):
        yield (
            "Black-box images were made on the network in brackets; "
            "a copy is the same network, trained independently."
        )
    hardware = sorted({name for row in table.rows if row.search_cost for name in row.search_cost.hardware})
    if table.show_cost and hardware:
        yield f"Measured search cost is the wall time of one search on {'; '.join(hardware)}."


def _measured_cells(row: MeasuredRow, setting: Setting, table: TableResult, legend: Legend) -> list[Cell]:
    name = f"{_network(row)} + {row.defense}"
    cells = [Cell(_network(row), legend.marks(name, row.warnings)), Cell(row.defense)]
    cells += [Cell(f"{row.sweep.value:g}")] if row.sweep else []
    cells += [
        Cell(legend.percent(name, figure, setting), legend.marks(name, figure.warnings)) if figure else BLANK
        for figure in (row.clean, *map(row.attacks.get, table.columns), *[row.minimum] * table.show_minimum)
    ]
    if table.show_cost:
        # Three decimals, or as many as show two digits of a tiny network.
        decimals = max(3, 7 - floor(log10(row.parameters.mean or 1e6)))
        cells += [
            Cell(legend.number(name, row.parameters, 1e-6, decimals)),
            Cell(_search_time(name, row.search_cost, legend)) if row.search_cost else BLANK,
            Cell(row.search_method),
        ]
    return cells


def _search_time(name: str, cost: SearchCost, legend: Legend) -> str:
    seconds = cost.seconds.mean or 0
    unit, length = ("h", 3600) if seconds >= 3600 else ("min", 60) if seconds >= 60 else ("s", 1)
    devices = "/".join(sorted({"CPU" if device == "cpu" else "GPU" for device in cost.devices}))
    return legend.number(name, cost.seconds, 1 / length, 2 if unit == "h" else 1, f" {unit} on {devices}")


def _published_sections(table: TableResult) -> list[Section]:
    groups: dict[str, list[list[Cell]]] = {}
    for row in table.published.rows if table.published else ():
        values = [_network(row), row.defense, *[None] * bool(table.sweep_name), row.clean]
        values += [*map(row.attacks.get, table.columns), *[row.minimum] * table.show_minimum]
        values += [row.million_parameters, row.search_cost, row.search_method] * table.show_cost
        cells = [BLANK if value is None else Cell(str(value)) for value in values]
        groups.setdefault(f"Published: {row.dataset}, {row.threat}", []).append(cells)
    return [Section(title, rows) for title, rows in groups.items()]


def _cross_layout(table: TableResult, legend: Legend) -> tuple[list[Column], list[Section], list[str]]:
    defenses = list(dict.fromkeys(row.defense for row in table.rows))
    columns = [NETWORK, *(Column(defense, block="defenses") for defense in defenses)]
    sections = [_cross_section(group, defenses, legend) for group in table.measured]
    return columns, sections, list(_cross_notes(table))


def _cross_notes(table: TableResult) -> Iterator[str]:
    def listed(columns: Iterable[str]) -> str:
        return ", ".join(column_title(name, table) for name in columns) or "no attack"

    attacks = listed(table.columns)
    yield f"Clean / worst-case accuracy in percent. The worst case is per image, over: {attacks}."
    for row in table.rows:
        if len(row.attacks) < len(table.columns):
            yield f"{_network(row)} + {row.defense} did not face them all. It faced: {listed(row.attacks)}."


def _cross_section(group: Group, defenses: list[str], legend: Legend) -> Section:
    lines: dict[tuple[str, int], dict[str, Cell]] = {}
    repeats: Counter[tuple[str, str]] = Counter()
    for row in group.rows:
        # Rows with the same names get a line each, or one would hide the other.
        repeats[_network(row), row.defense] += 1
        line = lines.setdefault((_network(row), repeats[_network(row), row.defense]), {})
        line[row.defense] = _cross_cell(row, group.setting, legend)
    return Section(
        f"Measured: {heading(group.setting)}",
        [
            [Cell(name), *(line.get(defense, BLANK) for defense in defenses)]
            for (name, _), line in lines.items()
        ],
    )


def _cross_cell(row: MeasuredRow, setting: Setting, legend: Legend) -> Cell:
    name = f"{_network(row)} + {row.defense}"
    clean, worst = (legend.percent(name, figure, setting) for figure in (row.clean, row.worst_case))
    text = worst if row.clean.mean is None else f"{clean} / {worst}"
    return Cell(text, legend.marks(name, row.warnings + row.worst_case.warnings))
