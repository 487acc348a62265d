"""Ranking models by their worst case per image."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice, product

from pydantic import Field

from robustbench_nas.core.manifest import Manifest, Row
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.robustbench import AUTOATTACK, Placing, placing
from robustbench_nas.core.uncertainty import Sample, rank_ranges
from robustbench_nas.core.values import Frozen
from robustbench_nas.core.verdict import unreliable
from robustbench_nas.reporting.results.costs import Costs, costs_of
from robustbench_nas.reporting.results.model_groups import ModelGroup, ModelGroups, Setting
from robustbench_nas.reporting.results.stage_results import StageResults
from robustbench_nas.reporting.results.statistic import Missing, Statistic, distinct

MOST_COMBINATIONS = 12


class LeaderboardRow(Costs):
    rank_range: tuple[int, int] | None = None
    """The best and the worst rank that the evidence allows.

    It is None if the row is unreliable, has no attack, or has no seed that faced all its attacks.
    """
    network: str
    defense: str
    clean: Statistic
    worst_case: Statistic
    certified: Statistic | None = Field(None, exclude_if=lambda result: result is None)
    """The fraction of images that are proved robust, if that was asked for."""
    interval: tuple[float, float] | None
    robustbench: Placing | None = Field(None, exclude_if=lambda place: place is None)
    """The row's place on RobustBench, if that has a leaderboard for this setting."""
    attacks: tuple[str, ...]
    tables: tuple[str, ...]
    models: tuple[str, ...]
    model_by_seed: dict[int, str]
    searches: tuple[str, ...]
    warnings: tuple[ResultWarning, ...]
    unreliable: tuple[str, ...]
    """The codes of any warnings for which its worst case says nothing of its robustness."""

    @property
    def name(self) -> str:
        return f"{self.network} + {self.defense}"


class Ranking(Frozen):
    setting: Setting
    rows: tuple[LeaderboardRow, ...]

    def networks(self) -> list[str]:
        """Names each row's network. Rows with the same names are told apart by their tables."""
        namesakes = Counter(entry.name for entry in self.rows)
        return [
            f"{entry.network} ({', '.join(entry.tables)})" if namesakes[entry.name] > 1 else entry.network
            for entry in self.rows
        ]


def rank_models(
    manifest: Manifest, groups: ModelGroups, results: StageResults, *, jointly: bool = False
) -> tuple[Ranking, ...]:
    """Gives a ranking for each setting, or `jointly` for the worst case over several kinds of threat."""
    tables: dict[str, dict[str, None]] = {}
    for table in manifest.tables:
        for run in (run for row in table.rows for run in row.runs):
            tables.setdefault(run.model, {})[table.name] = None
    rankings = []
    split = groups.split(row for table in manifest.tables for row in _told_apart(table.rows))
    for group, rows in _joined(split) if jointly else split:
        entries = [_unranked_row(row, group, results, tables) for row in _listed_once(rows)]
        ranked = _rank([(entry, sample) for entry, sample in entries if sample and not entry.unreliable])
        unranked = [entry for entry, sample in entries if entry.unreliable or not sample]
        rankings.append(Ranking(setting=group.setting, rows=(*ranked, *unranked)))
    return tuple(rankings)


def comparable_rows(
    rows: Sequence[Row], group: ModelGroup, results: StageResults
) -> list[tuple[LeaderboardRow, Sample]]:
    """Returns those of a table's rows that the leaderboard ranks, each once, and with all their attacks."""
    found = (_unranked_row(row, group, results, {}) for row in _listed_once(_told_apart(rows)))
    return [(entry, sample) for entry, sample in found if sample and not entry.unreliable]


def _joined(split: list[tuple[ModelGroup, list[Row]]]) -> Iterator[tuple[ModelGroup, list[Row]]]:
    """Takes one budget of each kind of threat. A ranking needs two models that faced all of them."""
    by_images: dict[str, dict[str, list[tuple[ModelGroup, list[Row]]]]] = {}
    for group, rows in split:
        if not (threat := group.setting.threat).smoothing:
            by_images.setdefault(group.setting.test_set, {}).setdefault(threat.norm, []).append((group, rows))
    for by_kind in by_images.values():
        kinds_of: dict[str, dict[str, None]] = {}
        for kind, settings in by_kind.items():
            for model in (model for group, _ in settings for model in group.models):
                kinds_of.setdefault(model, {})[kind] = None
        for kinds in dict.fromkeys(tuple(kinds) for kinds in kinds_of.values() if len(kinds) > 1):
            for (first, rows), *others in islice(
                product(*map(by_kind.__getitem__, kinds)), MOST_COMBINATIONS
            ):
                joint = first.joined([group for group, _ in others])
                faced = [row for row in rows if all(run.model in joint.models for run in row.runs)]
                if len(_listed_once(faced)) > 1:
                    yield joint, faced


def _listed_once(rows: Sequence[Row]) -> list[Row]:
    """Joins the rows that share a model. After a merge, each may have seeds that the others lack."""
    joined: list[Row] = []
    places: dict[str, int] = {}
    for row in rows:
        place = next((places[run.model] for run in row.runs if run.model in places), len(joined))
        if place == len(joined):
            joined.append(row)
        elif new := tuple(run for run in row.runs if run.model not in places):
            joined[place] = joined[place].model_copy(update={"runs": joined[place].runs + new})
        places.update((run.model, place) for run in row.runs if run.model not in places)
    return joined


def _told_apart(rows: Sequence[Row]) -> list[Row]:
    """Adds its place in the sweep to the name of each row whose model changes along one."""
    models: dict[tuple[str, str, str], set[str]] = {}
    for row in rows:
        models.setdefault((row.network, row.defense, row.dataset), set()).add(row.runs[0].model)
    return [
        row.model_copy(update={"network": f"{row.network} ({row.sweep})"})
        if row.sweep and len(models[row.network, row.defense, row.dataset]) > 1
        else row
        for row in rows
    ]


def _unranked_row(
    row: Row, group: ModelGroup, results: StageResults, tables: dict[str, dict[str, None]]
) -> tuple[LeaderboardRow, Sample | None]:
    models = {run.model: group.models[run.model] for run in row.runs}
    by_seed = {run.seed: models[run.model] for run in row.runs}
    attacks = tuple(dict.fromkeys(name for model in models.values() for name in model.attacks.values()))
    # A seed that was planned with fewer attacks than the others would flatter the mean.
    spared = [seed for seed, model in by_seed.items() if set(attacks) - set(model.attacks.values())]
    attacked = {seed: model.outcomes for seed, model in by_seed.items() if attacks and seed not in spared}
    search_of = {attacked[run.seed]: run.search for run in row.runs if run.seed in attacked}
    masks = {keys: mask for keys in search_of if not isinstance(mask := results.survivors(keys), Missing)}
    noise = max((found.noise for keys in attacked.values() for found in results.outcomes(keys)), default=0)
    sample = None
    if masks and group.setting.images:
        sample = Sample(
            list(masks.values()), group.setting.images, noise, [search_of[keys] for keys in masks]
        )
    worst_case = results.accuracy(attacked, not_run=spared)
    certified = results.certified({seed: model.proof for seed, model in by_seed.items() if model.proof})
    judged = [
        keys for one in models.values() if one.outcomes in masks for keys in one.by_threat or [one.outcomes]
    ]
    entry = LeaderboardRow(
        **costs_of({run.seed: run.model for run in row.runs}, results),
        network=row.network,
        defense=row.defense,
        clean=results.accuracy({seed: (model.clean,) for seed, model in by_seed.items()}),
        worst_case=worst_case,
        certified=certified,
        interval=sample.interval() if sample else None,
        attacks=attacks,
        tables=tuple(dict.fromkeys(name for key in models for name in tables.get(key, ()))),
        models=tuple(models),
        model_by_seed={run.seed: run.model for run in row.runs},
        searches=tuple(dict.fromkeys(run.search for run in row.runs if run.search)),
        unreliable=tuple(sorted({code for keys in judged for code in unreliable(results.outcomes(keys))})),
        warnings=distinct(
            group.warnings(row) + worst_case.warnings + (certified.warnings if certified else ())
        ),
    )
    faced = [{one.attack for one in results.outcomes(keys) if one.family == "suite"} for keys in masks]
    if sample and not (entry.unreliable or group.setting.also) and all(faced):
        is_standard = len(faced) == 1 and AUTOATTACK in faced[0]
        place = placing(
            group.images, group.setting.threat, sample.mean, sample.interval(), is_standard=is_standard
        )
        entry = entry.model_copy(update={"robustbench": place})
    return entry, sample


def _rank(entries: list[tuple[LeaderboardRow, Sample]]) -> Iterator[LeaderboardRow]:
    """Sorts the rows best first, and gives each its range of ranks."""
    entries = sorted(entries, key=lambda pair: (-pair[1].mean, -(pair[0].clean.mean or 0)))
    for (entry, _), ranks in zip(entries, rank_ranges([sample for _, sample in entries]), strict=True):
        yield entry.model_copy(update={"rank_range": ranks})
