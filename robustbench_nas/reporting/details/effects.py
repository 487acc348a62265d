"""What each option added to a search's rewards."""

from itertools import islice

from robustbench_nas.core.manifest import Manifest
from robustbench_nas.reporting.details.table import DetailRow, DetailTable, Quantity
from robustbench_nas.reporting.results.stage_results import StageResults, StageSummary
from robustbench_nas.reporting.results.statistic import Statistic

_TITLES, _DEVIATIONS = ("Effect", "95% low", "95% high"), 1.96
_MOST_SEARCHES = 20


def searches_of(manifest: Manifest) -> dict[str, str]:
    """Returns the key and the name of each row's first search, or of a lone one."""
    firsts = {row.runs[0].search for table in manifest.tables for row in table.rows}
    names: dict[str, str] = {}
    for stage in manifest.stages:
        if stage.key in firsts or (not firsts and stage.label.startswith("search ")):
            name = stage.label.removeprefix("search ")
            names[stage.key] = f"{name} ({stage.key})" if name in names.values() else name
    return dict(islice(names.items(), _MOST_SEARCHES))


def effect_table(manifest: Manifest, results: StageResults) -> DetailTable:
    summaries = {name: results.summary(key) for key, name in searches_of(manifest).items()}
    return DetailTable(
        name="effects",
        title="Estimated effects on a search's reward",
        tested="Option",
        columns=tuple(Quantity(title=title, unit="number") for title in _TITLES),
        rows=tuple(
            DetailRow(
                section=name,
                name=f"{effect.decision}: {effect.option}",
                values={
                    title: Statistic.over({0: 100 * (effect.mean + side * _DEVIATIONS * effect.sd)})
                    for title, side in zip(_TITLES, (0, -1, 1), strict=True)
                },
            )
            for name, search in summaries.items()
            if isinstance(search, StageSummary)
            for effect in search.effects
        ),
        notes=(
            "In points of reward, against the decision's average option. An op's effect is that on one edge.",
            "They come from a model of the trials, and say nothing of a longer training.",
        ),
    )
