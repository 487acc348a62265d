"""A table of how long training and attacks took."""

from robustbench_nas.reporting.cells import BLANK, NETWORK, Legend, heading
from robustbench_nas.reporting.figures import Figure
from robustbench_nas.reporting.sheet import Cell, Column, Section
from robustbench_nas.reporting.tables import Group, TableResult

_NOTES = [
    "Seconds. An epoch is timed without its held-out check, and the ratio is to the first row's.",
    "An attack's time is for 100 images, without loading the model or scoring them.",
    "Stages that run at once slow each other: for figures to publish, use --workers 1.",
]


def timing_layout(table: TableResult, legend: Legend) -> tuple[list[Column], list[Section], list[str]]:
    columns = [NETWORK, Column("Defense", numeric=False)]
    columns += [Column("Epoch", block="epoch"), Column("Ratio", block="epoch")]
    columns += [Column(name, block="attacks") for name in table.columns]
    sections = [_measured(group, table, legend) for group in table.measured]
    if published := table.published:
        first = published.rows[0].epoch_seconds
        lines = [
            [
                *(row.network, row.defense, row.epoch_seconds),
                f"{row.epoch_seconds / first:.2f}" if row.epoch_seconds and first else None,
                *map(row.attacks.get, table.columns),
            ]
            for row in published.rows
        ]
        rows = [[BLANK if value is None else Cell(str(value)) for value in line] for line in lines]
        sections.append(Section(f"Published: {published.rows[0].dataset}, on the authors' hardware", rows))
    return columns, sections, _NOTES


def _measured(group: Group, table: TableResult, legend: Legend) -> Section:
    def seconds(name: str, figure: Figure | None) -> Cell:
        if figure is None:
            return BLANK
        return Cell(legend.number(name, figure, 1, 1 if (figure.mean or 0) >= 100 else 3))

    rows: list[list[Cell]] = []
    first = None
    for row in group.rows:
        assert row.timing is not None
        name, epoch = f"{row.label} + {row.defense}", row.timing.epoch
        mean = epoch.mean if epoch else None
        first = first if rows else mean
        rows.append(
            [
                Cell(row.label, legend.marks(name, row.warnings)),
                Cell(row.defense),
                seconds(name, epoch),
                Cell(f"{mean / first:.2f}") if mean and first else BLANK,
                *(seconds(name, row.timing.attacks.get(column)) for column in table.columns),
            ]
        )
    return Section(f"Measured: {heading(group.setting)}", rows)
