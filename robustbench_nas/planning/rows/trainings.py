"""From a block's `[train]` keys, a network and a defense to the spec of a training."""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.results import SearchResult
from robustbench_nas.models.building import Architecture
from robustbench_nas.planning.resolving.inputs import Inputs
from robustbench_nas.planning.resolving.names import ResolvedBlock, ops_of, space_of
from robustbench_nas.planning.rows.choices import note_on, training_settings
from robustbench_nas.planning.rows.networks import Network
from robustbench_nas.planning.stage_graph import Note, Plan
from robustbench_nas.stages.kinds.searching import SearchSpec
from robustbench_nas.stages.kinds.training import TrainSpec
from robustbench_nas.stages.specs import DataRef, FineTuning, SearchedNetwork
from robustbench_nas.stages.training_files import TrainingFiles, training_files
from robustbench_nas.training.choosing.defaults import Keys
from robustbench_nas.training.settings import TrainSettings


class TrainingPlanner:
    def __init__(
        self,
        plan: Plan,
        resolved: ResolvedBlock,
        inputs: Inputs,
        info: DataInfo,
        compared: Sequence[TrainSettings],
        *,
        in_grid: bool = True,
    ) -> None:
        """`compared` are the settings of all points of its sweep, and of all its candidates."""
        self._plan, self._resolved, self._inputs, self._info = plan, resolved, inputs, info
        self._compared, self._in_grid = compared, in_grid and inputs.is_tested
        self._typical: GenotypeNetwork | None = None

    @property
    def is_open(self) -> bool:
        """Whether a time sets the length."""
        budget, block = self._plan.budget, self._resolved.block
        has_a_time = bool(budget and (budget.seconds or block.training_time))
        return has_a_time and not block.has_a_length

    def spec(
        self,
        network: SearchedNetwork | Architecture,
        defense: Component,
        data: DataRef,
        seed: int,
        seconds: float | None = None,
    ) -> tuple[TrainSpec, Note]:
        """The spec, and a note on what was chosen for it. `seconds` replaces its part of a time budget."""
        length: Keys = {}
        if self._plan.budget and self.is_open:
            timed, images = self._as_far_as_known(network), self._inputs.traits(data.dataset).images
            available = images - self._resolved.block.train.held_out_images(images)
            length = self._plan.budget.length(
                lambda keys: self._spec(timed, defense, data, 0, keys)[0],
                available,
                self._resolved.block,
                seconds,
            )
        return self._spec(network, defense, data, seed, length)

    def _as_far_as_known(self, network: SearchedNetwork | Architecture) -> Architecture:
        """Networks of one space differ severalfold in speed, so the plan waits for the search."""
        if not isinstance(network, SearchedNetwork):
            return network
        assert self._plan.run and self._plan.budget
        typical = self._stand_in_for(network)
        if (record := self._plan.run.stage(network.search).record()) is None:
            self._plan.budget.waits_for[network.search] = None
            return typical
        return GenotypeNetwork(genotype=cast(SearchResult, record.result).genotype, size=network.size)

    def _spec(
        self,
        network: SearchedNetwork | Architecture,
        defense: Component,
        data: DataRef,
        seed: int,
        length: Keys,
    ) -> tuple[TrainSpec, Note]:
        block, threat, inputs = self._resolved.block, self._resolved.threat, self._inputs
        block = block.model_copy(update={"train": block.train.model_copy(update=length)})
        if isinstance(network, SearchedNetwork):
            named, is_masked = Network(self._stand_in_for(network), self._info), False
        else:
            # Beside `weights`, the mean and std are that model's, and this is its black-box source.
            normalisation = () if block.is_given else (block.mean, block.std)
            named = Network(network, self._info, self._files["start_from"], *normalisation)
            is_masked = inputs.is_masked(named, data.dataset, defense, threat)
        traits, fine_tuning, findings = inputs.examined(named, data.dataset)
        if traits.has_sync_batch_norm and block.processes > 1:
            raise InputError(
                "The network's SyncBatchNorm layers would exchange statistics inside every attack. Use "
                "plain batch norm. On CUDA, train.sync_batch_norm = true then synchronises the loss alone."
            )
        settings, chosen = training_settings(
            block, inputs.traits(data.dataset), traits, threat, self._compared, in_grid=self._in_grid
        )
        keeps_scales = traits.is_trained and settings.optimizer == "muon"
        fine_tuning = fine_tuning.model_copy(update={"keeps_scales": keeps_scales, "sees_through": is_masked})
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
            fine_tuning=None if fine_tuning == FineTuning() else fine_tuning,
            keeps_defense=self._in_grid and settings.recover,
            **self._files,
        )
        return spec, note_on(threat, defense, length | chosen, findings)

    @cached_property
    def _files(self) -> TrainingFiles:
        return training_files(self._resolved.block.train, self._info, self._resolved.folder)

    def _stand_in_for(self, network: SearchedNetwork) -> GenotypeNetwork:
        """Any network of the space is much like the one that the search has yet to find."""
        if self._typical is None:
            self._typical = cast(SearchSpec, self._plan.specs[network.search]).drawn(self._info, network.size)
        return self._typical
