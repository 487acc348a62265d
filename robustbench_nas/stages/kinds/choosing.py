"""Choosing among a row's candidates, by held-out training images alone."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal, cast

import torch
from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import DivergedError, UselessModelError
from robustbench_nas.core.manifest import PlannedStage, StagesNeededError
from robustbench_nas.core.results import Contest, ModelResult, Validation
from robustbench_nas.data.splits import class_sizes
from robustbench_nas.defenses.protocol import checked_under
from robustbench_nas.evaluation.evaluator import Extras, attack_in
from robustbench_nas.evaluation.in_memory import job_of
from robustbench_nas.evaluation.measurements.certify import Certify
from robustbench_nas.evaluation.session import Conditions, opened
from robustbench_nas.plugins.components import create
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.stages.context import Computed, Context
from robustbench_nas.stages.kinds.epochs import TrainedStage
from robustbench_nas.stages.kinds.training import TrainSpec
from robustbench_nas.stages.specs import (
    Planned,
    Stage,
    read_spec,
    result_of,
)
from robustbench_nas.stages.traces import asked_for_by
from robustbench_nas.stages.training_files import open_examples
from robustbench_nas.stages.work import Passes, passes_of
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.training.loop.final import split_for


class CandidateSpec(Stage):
    """A training, and an attack on its held-out images. If the training fails, that is its result."""

    kind: Literal["candidate"] = "candidate"
    training: TrainSpec
    attack: Component

    @property
    def parents(self) -> tuple[str, ...]:
        return self.training.parents

    def run(self, context: Context) -> Computed:
        """Its seconds are those of the training without the attack."""
        training = self.training
        _, examples = open_examples(self.data, context.data_dir)
        _, held = split_for(examples, training.settings, training.loop_seed)
        assert held is not None
        try:
            computed = training.run(context)
        except DivergedError as error:
            computed = Computed(ModelResult(parameters=0, failure=str(error)))
        if (result := cast(ModelResult, computed.result)).failure:
            failed = Validation(images=len(held), failure=result.failure)
            return Computed(ModelResult(parameters=0, validation=failed), computed.product)
        seconds, model = (
            context.checkpoints.seconds(),
            training.restored(context.run, context.folder.model_file),
        )
        conditions = Conditions(seed=training.seed, device=context.device)
        with seeded_globals(0):
            threat = checked_under(create("defenses", training.defense), training.threat)
        with opened(model.to(context.device), held, threat, conditions) as session:
            clean = session.clean.correct
            if threat.smoothing:  # Attacks would prefer another candidate than the one that proves the most.
                proofs = Certify().run(session, job_of(session)).per_image
                robust = proofs.get("proved", torch.zeros_like(clean))
            else:
                robust = attack_in(session, self.attack, Extras()).per_image["correct"]
        # As in the training's own checks, no class may win by its size.
        sizes = class_sizes(held.labels) if training.settings.balance else torch.ones(len(held))
        weights = (1 / sizes).double()
        accuracies = [float(weights[correct].sum() / weights.sum()) for correct in (clean, robust)]
        validation = Validation(images=len(held), clean=accuracies[0], robust=accuracies[1])
        return computed._replace(result=result.model_copy(update={"validation": validation}), seconds=seconds)

    def cost(self, planned: Planned) -> list[Passes]:
        network = self.training.workload(planned)
        held_out = self.training.settings.held_out_images(len(network.images))
        return [*self.training.cost(planned), Passes.over(network, held_out, passes_of(self.attack))]

    def trust(self) -> None:
        self.training.trust()

    def refuse_to_start(self) -> None:
        self.training.refuse_to_start()


class ChosenSpec(TrainedStage):
    """One seed's model, with the settings of the best candidate. It names no test image."""

    kind: Literal["chosen"] = "chosen"
    labels: tuple[str, ...]
    candidates: tuple[str, ...]
    trainings: tuple[TrainSpec, ...]
    """For each candidate, the training that gives this seed's model if it wins."""

    @property
    def parents(self) -> tuple[str, ...]:
        return (*self.candidates, *self.trainings[0].parents)

    def run(self, context: Context) -> Computed:
        """The weights and the times of the winner's training become this stage's."""
        run, found = context.run, dict[str, Validation]()
        for label, key in zip(self.labels, self.candidates, strict=True):
            validation = result_of(run, key, ModelResult).validation
            assert validation is not None
            found[label] = validation
        if not (trained := [label for label in found if not found[label].failure]):
            raise UselessModelError(
                f"Every candidate failed. With {self.labels[0]}: {found[self.labels[0]].failure}"
            )
        winner = max(trained, key=lambda label: (found[label].robust, found[label].clean))
        place = self.labels.index(winner)
        training, candidate = self.trainings[place], read_spec(run, self.candidates[place])
        assert isinstance(candidate, CandidateSpec)
        source = run.stage(candidate.key)
        if candidate.training.key != training.key:
            training = asked_for_by(self, training).in_folder(run)
            source = run.stage(training.key)
            # No plan names it, and it must not be cleaned away.
            context.folder.write_trial_keys([training.key])
            if source.record() is None:
                write_atomically(source.spec_file, training.model_dump_json())
                raise StagesNeededError([PlannedStage(key=training.key, label="the training")], 0)
        result, record = result_of(run, source.path.name, ModelResult), source.record()
        assert record is not None
        for file in source.path.glob("*.safetensors"):
            if not source.is_damaged(file):
                write_atomically(context.folder.path / file.name, file.read_bytes())
        chosen = {"validation": None, "selection": Contest(candidates=found, winner=winner)}
        return Computed(
            result.model_copy(update=chosen), context.folder.model_file, record.pace, record.seconds
        )

    def cost(self, planned: Planned) -> list[Passes]:
        if cast(CandidateSpec, planned.specs[self.candidates[0]]).training.key == self.trainings[0].key:
            return []
        return [work.times(1 / len(self.trainings)) for one in self.trainings for work in one.cost(planned)]

    def trust(self) -> None:
        self.trainings[0].trust()

    def restored(self, run: RunFolder, file: Path) -> nn.Module:
        contest = result_of(run, self.key, ModelResult).selection
        assert contest is not None
        return self.trainings[self.labels.index(contest.winner)].restored(run, file)

    def origin(self, specs: Mapping[str, Stage]) -> TrainSpec:
        """Candidates differ only in settings and options, so the first stands for all."""
        return self.trainings[0]
