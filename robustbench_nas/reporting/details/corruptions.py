"""Accuracy under common corruptions."""

from statistics import fmean

from robustbench_nas.core.results import CorruptionResult
from robustbench_nas.reporting.details.judged import JudgedRow, over_seeds
from robustbench_nas.reporting.details.table import DetailRow, DetailTable, Quantity
from robustbench_nas.reporting.results.statistic import Missing, distinct
from robustbench_nas.reporting.tables.legend import counted

_MEAN = "Mean"
_FOR_VALIDATION = ("gaussian_blur", "saturate", "spatter", "speckle_noise")


def corruption_table(rows: list[JudgedRow]) -> DetailTable:
    wanted = {keys: row for row in rows if any(keys := tuple(run.corruptions for run in row.row.runs))}
    found = tuple(line for row in wanted.values() for line in _lines(row))
    severities = dict.fromkeys(title for row in found for title in row.values if title != _MEAN)
    return DetailTable(
        name="corruptions",
        title="Accuracy under common corruptions",
        subject="Corruption",
        columns=tuple(Quantity(title=title) for title in (*severities, _MEAN)),
        rows=found,
        notes=(
            "Accuracy in percent, at each severity. No attack is involved.",
            "The benchmark's mean is over 15 kinds. Those marked (extra) are for validation alone.",
        ),
    )


def _lines(row: JudgedRow) -> list[DetailRow]:
    seeds = {run.seed: row.results.corruptions(run.corruptions) for run in row.row.runs if run.corruptions}
    done = [found for found in seeds.values() if not isinstance(found, Missing)]
    kinds = list(done[0].accuracy) if done else []
    averaged = [kind for kind in kinds if kind not in _FOR_VALIDATION] or kinds
    lines = {kind + " (extra)" * (kind not in averaged): [kind] for kind in kinds}
    lines[f"Mean of {counted(len(averaged), 'kind')}"] = averaged
    size = f", {counted(done[0].images, 'image')} at each severity" if done else ""
    clean = row.results.accuracy({run.seed: (run.clean,) for run in row.row.runs})
    warnings = distinct([*clean.warnings, *(warning for found in done for warning in found.warnings)])
    return [
        DetailRow(
            section=f"{row.name}, {row.setting.dataset}{size}",
            name=name,
            values=over_seeds({seed: _means(found, chosen) for seed, found in seeds.items()}, _MEAN),
            warnings=warnings if chosen is averaged else (),
        )
        for name, chosen in lines.items()
    ]


def _means(result: CorruptionResult | Missing, kinds: list[str]) -> dict[str, float] | Missing:
    if isinstance(result, Missing):
        return result
    by_severity = [fmean(level) for level in zip(*(result.accuracy[kind] for kind in kinds), strict=True)]
    return {**{str(level): mean for level, mean in enumerate(by_severity, 1)}, _MEAN: fmean(by_severity)}
