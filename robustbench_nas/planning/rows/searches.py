"""From a block's `[search]` keys to the spec of a search."""

from dataclasses import dataclass
from pathlib import Path

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.traits import DataTraits
from robustbench_nas.grids.schema import Block
from robustbench_nas.planning.resolving.plugins import resolve_defense
from robustbench_nas.planning.rows.choices import completed
from robustbench_nas.plugins.components import resolve
from robustbench_nas.plugins.objects import label, without_numbers
from robustbench_nas.plugins.registry import BUILT_IN, available
from robustbench_nas.searching.scorers.trained import open_scorer
from robustbench_nas.searching.settings import CELL_SPACES, SHARED_WEIGHTS, SearchSettings
from robustbench_nas.searching.size_cap import SizeCap
from robustbench_nas.searching.spaces.base import SearchSpace
from robustbench_nas.searching.spaces.opening import open_space
from robustbench_nas.stages.kinds.searching import SearchSpec
from robustbench_nas.stages.specs import DataRef
from robustbench_nas.training.choosing.defaults import Keys


@dataclass(frozen=True)
class ResolvedSearch:
    settings: SearchSettings
    space: Component | None
    scorer: Component | None
    """The space and the scorer are None if they are the paper's, as stored searches knew no others."""
    defense: Component
    ops: tuple[Component, ...]


def resolve_search(block: Block, settings: SearchSettings, folder: Path) -> ResolvedSearch:
    space = resolve("spaces", settings.space, folder)
    scorer = resolve("scorers", settings.scorer_name, folder)
    if (space.name, scorer.name) == ("residual", "certified"):  # The denoising block cannot be bounded.
        space = space.model_copy(update={"options": space.options | {"denoise": False}})
    in_cells = space.name in CELL_SPACES
    if scorer.name == SHARED_WEIGHTS and not in_cells:
        raise InputError(
            f"Only the paper's cells can share weights, and not the space {label(space.name)!r}. "
            'Set search.scorer = "training".'
        )
    if settings.max_parameters and "max_parameters" in space.options:
        raise InputError(
            f"The space {space.name} keeps to a cap by itself. In place of search.max_parameters, "
            f'write search.space = "{space.name}:max_parameters={settings.max_parameters}".'
        )
    own = None if "defense" in settings.model_fields_set else open_scorer(scorer).default_defense()
    defense = resolve_defense(block, folder, own or settings.defense)
    is_the_papers = scorer.name == SHARED_WEIGHTS and scorer.options["objective"] is None
    # Outside the paper's cells, a stored search's `ops` are those that were added, if any were.
    ops = tuple(dict.fromkeys((*settings.ops * in_cells, *settings.more_ops)))
    folded = {"ops": ops, "more_ops": ()} if settings.more_ops else {}
    return ResolvedSearch(
        settings=settings.model_copy(update={"space": space.name} | folded),
        space=None if in_cells else space,
        scorer=None if is_the_papers else scorer,
        defense=defense,
        ops=tuple(resolve("ops", name, folder) for name in ops),
    )


def checked_space(search: ResolvedSearch, info: DataInfo) -> SearchSpace:
    space = open_space(search.space, search.settings, info)
    space.drawn(0)  # A cap that nothing fits is thus refused before any work.
    return space


def search_spec(
    search: ResolvedSearch,
    block: Block,
    strategy: Component,
    *,
    kind: type,
    data: DataRef,
    traits: DataTraits,
    threat: ThreatModel,
    seed: int,
) -> tuple[SearchSpec, Keys]:
    """Returns the spec, and the keys chosen for it. `kind` is the class of the space's genotypes."""
    scorer = open_scorer(search.scorer)
    chosen = scorer.chosen_keys(search.settings, traits) if block.chooses else {}
    settings, chosen = completed(search.settings, chosen, traits)
    settings = scorer.completed(settings, traits.images)
    cap = settings.max_parameters
    spec = SearchSpec(
        data=data,
        threads=block.threads,
        strategy=strategy,
        defense=search.defense,
        ops=search.ops,
        threat=threat,
        # An alias is no part of the work, and neither is the number of an object.
        settings=settings.model_copy(
            update={
                "defense": search.defense.name,
                "ops": tuple(map(without_numbers, settings.ops)),
                "scorer": search.scorer and search.scorer.name,
            }
        ),
        cap=SizeCap(parameters=cap, size=block.network.for_kind(kind)) if cap else None,
        seed=seed,
        space=search.space,
        scorer=search.scorer,
    )
    return spec, chosen


def ops_left_out(spec: SearchSpec) -> list[str]:
    """Names the installed ops that a search lacks, since their owner may expect it to have them."""
    used = {op.name for op in spec.ops}
    installed = [name for name, (plugin, *_) in available("ops").items() if plugin.provider != BUILT_IN]
    if not (names := [name for name in installed if name not in used]):
        return []
    return [
        f"Installed, but not in this search: {', '.join(names)}. To add one, set search.more_ops={names[0]}."
    ]
