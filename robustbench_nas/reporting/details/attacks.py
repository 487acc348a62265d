"""Attacks beside each other: what each costs and finds, and how often targeted ones succeed."""

from collections.abc import Iterator

import numpy as np

from robustbench_nas.reporting.details.evaluated import Arrays, EvaluatedRow, once
from robustbench_nas.reporting.details.table import Curve, DetailRow, DetailTable, Quantity
from robustbench_nas.reporting.results.statistic import Missing, Statistic
from robustbench_nas.reporting.tables.legend import heading

_COLUMNS = (
    Quantity(title="Broken", unit="count"),
    Quantity(title="Share of the best"),
    Quantity(title="Only by it", unit="count"),
    Quantity(title="Forward passes", unit="count"),
    Quantity(title="Backward passes", unit="count"),
)
_LISTED_IMAGES = 12


def comparison_table(rows: list[EvaluatedRow]) -> DetailTable:
    wanted = once(rows, lambda row: row.row.runs[0].counted)
    found = tuple(line for row in wanted for line in _compared(row))
    alone = [
        f"Only {row.name} broke {_listed(row.only_images)} ({row.section})."
        for row in found
        if row.only_images
    ]
    return DetailTable(
        name="attacks",
        title="The attacks compared",
        tested="Attack",
        columns=_COLUMNS,
        rows=found,
        notes=(
            "The best is all the images that any of these attacks broke; shares are in percent. First seed.",
            "Passes are means over the images that are correct when clean. Images are numbered from 0.",
            *alone,
        ),
    )


def _compared(row: EvaluatedRow) -> Iterator[DetailRow]:
    run, section = row.row.runs[0], f"{row.name}, {heading(row.setting)}"
    stages = {name: row.arrays(key) for name, key in run.counted.items()}
    clean = row.results.outcomes([run.clean])
    done = {name: found for name, found in stages.items() if clean and not isinstance(found, Missing)}
    breakers = sum(np.isfinite(found["passes_to_break"]).astype(int) for found in done.values())
    for name, found in stages.items():
        if name not in done:
            gap = found if isinstance(found, Missing) else Missing(status="not run")
            yield DetailRow(section=section, name=name, values={"Broken": Statistic.over({run.seed: gap})})
            continue
        line = _line(done[name], np.array(clean[0].flags), np.asarray(breakers), run.seed)
        warnings = row.results.warnings(run.counted[name])
        yield line.model_copy(update={"section": section, "name": name, "warnings": warnings})


def _line(found: Arrays, attacked: np.ndarray, breakers: np.ndarray, seed: int) -> DetailRow:
    passes, count = found["passes_to_break"], max(1, int(attacked.sum()))
    broken = np.isfinite(passes)
    alone = np.flatnonzero(broken & (breakers == 1))
    best = np.count_nonzero(breakers)
    fraction = broken.sum() / best if best else None
    values = (
        broken.sum(),
        fraction,
        len(alone),
        found["forward"].sum() / count,
        found["backward"].sum() / count,
    )
    steps, firsts = np.unique(passes[broken].clip(min=1), return_counts=True)
    most = max(1.0, float((found["forward"] + found["backward"]).max()))
    return DetailRow(
        section="",
        name="",
        values={
            column.title: Statistic.over({seed: float(value)})
            for column, value in zip(_COLUMNS, values, strict=True)
            if value is not None
        },
        curve=Curve(x=(*steps.tolist(), most), y=(*(firsts.cumsum() / count).tolist(), broken.sum() / count)),
        only_images=tuple(alone.tolist()),
    )


def _listed(images: tuple[int, ...]) -> str:
    shown, rest = ", ".join(map(str, images[:_LISTED_IMAGES])), len(images) - _LISTED_IMAGES
    return f"image{'s' * (len(images) > 1)} {shown}" + f" and {rest} more, which results.json lists" * (
        rest > 0
    )


def targeted_table(rows: list[EvaluatedRow]) -> DetailTable:
    found = []
    for row in once(rows, lambda row: True):
        rates: dict[str, dict[int, float | Missing]] = {}
        for run in row.row.runs:
            for name, key in run.attacks.items():
                done = row.results.outcomes([key])
                rate = done[0].success if done else row.results.missing(key)
                if rate is not None and name in run.targeted:
                    rates.setdefault(name, {})[run.seed] = rate
        if rates:
            values = {name: Statistic.over(by_seed) for name, by_seed in rates.items()}
            found.append(
                DetailRow(section=heading(row.setting), name=row.name, values=values, warnings=row.warnings)
            )
    return DetailTable(
        name="targeted",
        title="The success rate of targeted attacks",
        columns=tuple(
            Quantity(title=title) for title in dict.fromkeys(key for row in found for key in row.values)
        ),
        rows=tuple(found),
        notes=(
            "The percent of correctly classified images that reach their target, unless it is their class.",
        ),
    )
