"""From a block's `[train]` keys, a network and a defense to the spec of a training."""

from functools import cached_property

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.models.building import Architecture
from robustbench_nas.planning.choices import note_on, training_settings
from robustbench_nas.planning.inputs import Inputs
from robustbench_nas.planning.intake import Network
from robustbench_nas.planning.names import ResolvedBlock, ops_of
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.planning.user_code import space_of
from robustbench_nas.searching.spaces.opening import open_space
from robustbench_nas.stages.inputs import trust_plugins
from robustbench_nas.stages.specs import DataRef, Intake, SearchedNetwork, SearchSpec, TrainSpec
from robustbench_nas.stages.training_files import TrainingFiles, training_files
from robustbench_nas.training.parts import parts_matter


class TrainingPlanner:
    def __init__(self, plan: Plan, resolved: ResolvedBlock, inputs: Inputs, info: DataInfo) -> None:
        self._plan, self._resolved, self._inputs, self._info = plan, resolved, inputs, info
        self._typical: GenotypeNetwork | None = None
        self._most_processes: dict[str, int] = {}

    def spec(
        self, network: SearchedNetwork | Architecture, defense: Component, data: DataRef, seed: int
    ) -> tuple[TrainSpec, str]:
        """The spec, and a note on what was chosen for it."""
        block, threat, inputs = self._resolved.block, self._resolved.threat, self._inputs
        if isinstance(network, SearchedNetwork):
            named, is_masked = Network(self._stand_in_for(network), self._info), False
        else:
            # Beside `weights`, the mean and std are that model's, and this is its black-box source.
            normalisation = () if block.is_given else (block.mean, block.std)
            named = Network(network, self._info, self._files["start_from"], *normalisation)
            is_masked = inputs.is_masked(named, data.dataset, defense, threat)
        traits, intake, findings = inputs.examined(named, data.dataset)
        settings, chosen = training_settings(block, inputs.traits(data.dataset), traits, threat)
        has_fixed_parts = parts_matter(settings, traits.has_batch_norm, defense)
        splits = has_fixed_parts and "batch_parts" not in block.train.model_fields_set
        keeps_scales = traits.is_trained and settings.optimizer == "muon"
        intake = intake.model_copy(update={"keeps_scales": keeps_scales, "sees_through": is_masked})
        if is_masked:
            findings = (*findings, "the training sees through a mask on its logits or gradients")
        spec = TrainSpec(
            data=data,
            threads=block.threads,
            network=network,
            ops=ops_of(network),
            space=space_of(network),
            defense=defense,
            threat=threat,
            settings=settings,
            seed=seed,
            intake=None if intake == Intake() else intake,
            **self._files,
        )
        if splits and (spec := self._split(spec)).settings.batch_parts > 1:
            chosen = chosen | {"batch_parts": spec.settings.batch_parts}
        if has_fixed_parts:
            self._most_processes[spec.key] = spec.settings.batch_parts
        return spec, note_on(threat, defense, chosen, findings)

    def shared_out(self, key: str, training: TrainSpec) -> str:
        """Note how many processes the stage `key` has use for."""
        asked = self._resolved.block.processes
        if (count := min(asked, self._most_processes.get(training.key, asked))) > 1:
            self._plan.processes[key] = count
        if count < asked and not (self._plan.run and self._plan.run.stage(key).record_file.exists()):
            advice = (
                f"A training keeps its batch_parts of {count}, and has no use for "
                "more processes. "
                f"To start it anew with all, set train.batch_parts={asked}."
            )
            self._plan.advice[advice] = None
        return key

    def _split(self, spec: TrainSpec) -> TrainSpec:
        """There is one part for each process, unless the folder has this training with other parts."""

        def with_parts(count: int) -> TrainSpec:
            fields = {name: getattr(spec, name) for name in TrainSpec.model_fields}
            return TrainSpec(**fields | {"settings": spec.settings.model_copy(update={"batch_parts": count})})

        asked, begun = self._resolved.block.processes, self._plan.begun_trainings
        return with_parts(
            next(
                (
                    count
                    for count in (asked, *sorted(begun))
                    if count in begun and with_parts(count).key in begun[count]
                ),
                asked,
            )
        )

    @cached_property
    def _files(self) -> TrainingFiles:
        return training_files(self._resolved.block.train, self._info, self._resolved.folder)

    def _stand_in_for(self, network: SearchedNetwork) -> GenotypeNetwork:
        """Any network of the space is much like the one that the search has yet to find."""
        if self._typical is None:
            search = self._plan.specs[network.search]
            assert isinstance(search, SearchSpec)
            trust_plugins(search)
            genotype = open_space(search.space, search.settings, self._info).drawn(0)
            self._typical = GenotypeNetwork(genotype=genotype, size=network.size)
        return self._typical
