"""What each option added to a search's rewards."""

from collections.abc import Mapping

from robustbench_nas.core.manifest import Manifest
from robustbench_nas.core.results import SearchResult
from robustbench_nas.reporting.details.table import DetailRow, DetailTable, Quantity
from robustbench_nas.reporting.results.statistic import Statistic
from robustbench_nas.store.run_folder import RunFolder

_TITLES, _DEVIATIONS = ("Effect", "95% low", "95% high"), 1.96
_MOST_SEARCHES = 20


def searches_of(manifest: Manifest, run: RunFolder) -> dict[str, SearchResult]:
    """By their labels: that of each row's first seed, or those of a lone command."""
    firsts = {row.runs[0].search for table in manifest.tables for row in table.rows}
    stages = [
        one for one in manifest.stages if one.key in firsts or (not firsts and one.key.startswith("search-"))
    ]
    found: dict[str, SearchResult] = {}
    for stage in stages[:_MOST_SEARCHES]:
        if (record := run.stage(stage.key).record()) and isinstance(record.result, SearchResult):
            name = stage.label.removeprefix("search ")
            found[f"{name} ({stage.key})" if name in found else name] = record.result
    return found


def effect_table(searches: Mapping[str, SearchResult]) -> DetailTable:
    return DetailTable(
        name="effects",
        title="Estimated effects on a search's reward",
        subject="Option",
        columns=tuple(Quantity(title=title, unit="number") for title in _TITLES),
        rows=tuple(
            DetailRow(
                section=f"{name}; {len(search.trials):,} trials",
                name=f"{effect.decision}: {effect.option}",
                values={
                    title: Statistic.over({0: 100 * (effect.mean + side * _DEVIATIONS * effect.sd)})
                    for title, side in zip(_TITLES, (0, -1, 1), strict=True)
                },
            )
            for name, search in searches.items()
            for effect in search.effects
        ),
        notes=(
            "In points of reward, against the decision's average option. An op's effect is that on one edge.",
            "They come from a model of the trials, and say nothing of a longer training.",
        ),
    )
