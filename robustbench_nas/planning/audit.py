"""The stages of an audit: proper trainings of sampled networks, and each scorer's opinion of them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import AnyGenotype, Genotype, GenotypeNetwork, SpaceGenotype
from robustbench_nas.core.values import derive_seed
from robustbench_nas.grids.effects import why_no_search_uses
from robustbench_nas.grids.schema import Block
from robustbench_nas.planning.resolving.inputs import Inputs
from robustbench_nas.planning.resolving.names import resolve_block
from robustbench_nas.planning.rows.choices import note_on, training_settings
from robustbench_nas.planning.rows.networks import Network
from robustbench_nas.planning.rows.searches import checked_space, resolve_search, search_spec
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.plugins.objects import label
from robustbench_nas.searching.scorers.trained import open_scorer
from robustbench_nas.searching.settings import SHARED_WEIGHTS
from robustbench_nas.stages.kinds.scores import ScoresSpec
from robustbench_nas.stages.kinds.searching import SearchSpec, network_trial, trial_spec
from robustbench_nas.stages.kinds.trials import TrialSpec, TrialTraining
from robustbench_nas.stages.tracer import Tracer
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.samples import TrainedSample

_CHECK_STEPS = 10
_HELD_OUT = 2000
_DRAWS_FOR_EACH = 20


@dataclass
class AuditPlan:
    plan: Plan
    trainings: list[list[str]] = field(default_factory=list)
    """The stages of each network's seeds. A stored sample needs none."""
    trials: dict[str, TrialSpec] = field(default_factory=dict)
    """Those stages, by their keys."""
    scorings: dict[str, tuple[SearchSpec, list[str]]] = field(default_factory=dict)
    """For each scorer: a search that would use it, and its stages."""


class AuditPlanner:
    def __init__(
        self, block: Block, folder: Path, run: RunFolder, data_dir: Path | None, seed: int, grid: str
    ) -> None:
        """`grid` is the digest of the grid that `block` is from."""
        self._block, self._folder, self._seed = block, folder, seed
        self._resolved = resolved = resolve_block(block, folder)
        assert resolved.search is not None
        self._inputs = inputs = Inputs(data_dir, is_tested=False)
        self._info = inputs.dataset(resolved.dataset).info
        self._data, _ = inputs.training_images(resolved.dataset)
        self._traits = inputs.traits(resolved.dataset)
        self._images = self._traits.images
        self._searching, self._space = resolved.search, checked_space(resolved.search, self._info)
        if block.search.max_parameters:
            raise InputError("An audit samples the whole space. Leave search.max_parameters out.")
        self.audit = AuditPlan(Plan(run=run, tracer=Tracer(data_dir, run, grid)))

    def train_a_sample(self, count: int, seeds: int, held_out: int | None) -> list[AnyGenotype]:
        block, search = self._block, self._search(self._block.search.scorer_name)
        held_out = held_out or min(_HELD_OUT, self._images // 5)
        if 2 * (held_out + block.train.held_out_images(self._images)) > self._images:
            raise InputError(f"Hold out at most half of the {self._images:,} training images.")
        if block.train.start_from or block.train.extra_images or len(block.defenses) > 1:
            raise InputError("An audit trains with one defense, from scratch, on the dataset's own images.")
        (defense,) = self._resolved.defenses.values()
        genotypes, size = self._drawn(count), block.network.for_kind(self._space.kind)
        # All networks are trained alike, with the settings that suit the first.
        search.trust()
        first = Network(GenotypeNetwork(genotype=genotypes[0], size=size), self._info)
        traits = self._inputs.examined(first, self._resolved.dataset).traits
        settings, chosen = training_settings(
            block, replace(self._traits, images=self._images - held_out), traits, search.threat
        )
        training = TrialTraining(defense=defense, settings=settings, check_steps=_CHECK_STEPS)
        note = note_on(search.threat, defense, chosen)
        for number, genotype in enumerate(genotypes, start=1):
            network = GenotypeNetwork(genotype=genotype, size=size)
            keys = []
            for seed in range(seeds):
                # The scorers draw their held-out images apart, so luck with these hardly passes for skill.
                spec = network_trial(search, network, training, held_out, "audit's images", ("audit", seed))
                keys.append(self.audit.plan.add(spec, f"train network {number}, seed {seed}", note))
                self.audit.trials[keys[-1]] = spec
            self.audit.trainings.append(keys)
        return genotypes

    def reuse(self, sample: TrainedSample) -> list[AnyGenotype]:
        if sample.fingerprint != self._data.fingerprint:
            raise InputError(f"The sample was trained on other images: those of {sample.dataset}.")
        if sample.threat != self._resolved.threat:
            raise InputError(f"The sample was trained at {sample.threat}, not at {self._resolved.threat}.")
        genotypes, own = [trained.network.genotype for trained in sample.networks], self._space.drawn(0)
        if not all(_is_alike(genotype, own) for genotype in genotypes):
            raise InputError(
                f"The sample is of the space {sample.space}. Give that, with the code and the keys of "
                "[search] that it had then."
            )
        return genotypes

    def refuse_idle_keys(self) -> None:
        """Refuses a key of `[search]` that none of the audit's scorers uses."""
        names = [search.settings.scorer_name for search, _ in self.audit.scorings.values()]
        space = self._searching.settings.space
        for key in sorted(self._block.search.model_fields_set):
            reasons = [why_no_search_uses(key, space, name) for name in names]
            if key == "trials" and SHARED_WEIGHTS not in names:
                reasons = ["only shared weights need a search's trials. Leave it out."]
            if all(reasons):
                raise InputError(f"The setting search.{key} would have no effect: {reasons[0]}")

    def score(self, scorer: str, genotypes: Sequence[AnyGenotype]) -> None:
        search, add = self._search(scorer), self.audit.plan.add
        cells = tuple(genotype for genotype in genotypes if isinstance(genotype, Genotype))
        if missing := {op for genotype in cells for op in genotype.ops} - set(search.settings.ops):
            raise InputError(f"The sample has ops that search.ops lacks: {', '.join(sorted(missing))}.")
        if open_scorer(search.scorer).shares_weights:
            spec = ScoresSpec(data=self._data, threads=search.threads, search=search, genotypes=cells)
            keys = [add(spec, f"score all networks by {label(scorer)}")]
        else:
            size = search.settings.size(self._space.kind)
            keys = []
            for number, genotype in enumerate(genotypes, start=1):
                trial = trial_spec(search, GenotypeNetwork(genotype=genotype, size=size), self._images)
                keys.append(add(trial, f"score network {number} by {label(scorer)}"))
        self.audit.scorings[label(scorer)] = search, keys

    def _search(self, scorer: str) -> SearchSpec:
        block, resolved = self._block, self._resolved
        settings = block.search.model_copy(update={"scorer": scorer})
        (strategy,) = resolved.strategies.values()
        return search_spec(
            replace(resolve_search(block, settings, self._folder), space=self._searching.space),
            block,
            strategy,
            kind=self._space.kind,
            data=self._data,
            traits=self._traits,
            threat=resolved.threat,
            seed=self._seed,
        )[0]

    def _drawn(self, count: int) -> list[AnyGenotype]:
        """Draws networks. A larger sample begins with the smaller one, and so reuses its trainings."""
        drawn: dict[str, AnyGenotype] = {}
        for number in range(_DRAWS_FOR_EACH * count):
            genotype = self._space.drawn(derive_seed(self._seed, "audit's network", number))
            drawn[genotype.model_dump_json()] = genotype
            if len(drawn) == count:
                return list(drawn.values())
        raise InputError(f"Only {len(drawn)} different networks were found in the space. Ask for fewer.")


def _is_alike(genotype: AnyGenotype, own: AnyGenotype) -> bool:
    if isinstance(genotype, SpaceGenotype) and isinstance(own, SpaceGenotype):
        # Our own space's genotypes build the same network in every version. Other code may have changed.
        ignored = {"version"} if own.space.name == "residual" and not own.space.path else set()
        return genotype.space.model_dump(exclude=ignored) == own.space.model_dump(exclude=ignored)
    if isinstance(genotype, Genotype) and isinstance(own, Genotype):
        return _outline(genotype) == _outline(own)
    return type(genotype) is type(own)


def _outline(genotype: Genotype) -> list[tuple[bool, int]]:
    return [(cell.reduction, len(cell.nodes)) for cell in genotype.cells]
