"""Choosing among a row's candidates, by held-out training images alone."""

import torch

from robustbench_nas.core.errors import DivergedError, InputError, UselessModelError
from robustbench_nas.core.manifest import PlannedStage, StagesNeededError
from robustbench_nas.core.records import Record
from robustbench_nas.core.results import Contest, ModelResult, Validation
from robustbench_nas.data.splits import class_sizes
from robustbench_nas.defenses.protocol import checked_under
from robustbench_nas.evaluation.evaluator import Extras, attack_in
from robustbench_nas.evaluation.in_memory import job_of
from robustbench_nas.evaluation.measurements.certify import Certify
from robustbench_nas.evaluation.session import Conditions, opened
from robustbench_nas.plugins.components import create
from robustbench_nas.plugins.reads import note
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.stages.evaluating import Context
from robustbench_nas.stages.inputs import read_spec, restored_model
from robustbench_nas.stages.specs import CandidateSpec, ChosenSpec
from robustbench_nas.stages.training import train_stage, training_seed
from robustbench_nas.stages.training_files import open_examples
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.training.loop.final import split_for


def candidate_stage(spec: CandidateSpec, context: Context) -> tuple[ModelResult, float | None, float]:
    """The result, the seconds of an epoch, and those of the training without the attack."""
    training = spec.training
    _, examples = open_examples(spec.data, context.data_dir)
    _, held = split_for(examples, training.settings, training_seed(training))
    assert held is not None
    try:
        result, pace = train_stage(training, context)
    except DivergedError as error:
        result, pace = ModelResult(parameters=0, failure=str(error)), None
    if result.failure:
        failed = Validation(images=len(held), failure=result.failure)
        return ModelResult(parameters=0, validation=failed), None, context.checkpoints.seconds()
    seconds, model = context.checkpoints.seconds(), restored_model(context.folder.model_file, training)
    conditions = Conditions(seed=training.seed, device=context.device)
    with seeded_globals(0):
        threat = checked_under(create("defenses", training.defense), training.threat)
    with opened(model.to(context.device), held, threat, conditions) as session:
        clean = session.clean.correct
        if threat.smoothing:  # Attacks would prefer another candidate than the one that proves the most.
            robust = Certify().run(session, job_of(session)).per_image.get("proved", torch.zeros_like(clean))
        else:
            robust = attack_in(session, spec.attack, Extras()).per_image["correct"]
    # As in the training's own checks, no class may win by its size.
    weights = (1 / class_sizes(held.labels) if training.settings.balance else torch.ones(len(held))).double()
    accuracies = [float(weights[correct].sum() / weights.sum()) for correct in (clean, robust)]
    validation = Validation(images=len(held), clean=accuracies[0], robust=accuracies[1])
    return result.model_copy(update={"validation": validation}), pace, seconds


def chosen_stage(spec: ChosenSpec, context: Context) -> tuple[ModelResult, float | None, float]:
    """The same of the winner's training, whose weights become this stage's."""
    run, found = context.run, dict[str, Validation]()
    for label, key in zip(spec.labels, spec.candidates, strict=True):
        validation = _model_result(run.stage(key).record(), key).validation
        assert validation is not None
        found[label] = validation
    if not (trained := [label for label in found if not found[label].failure]):
        raise UselessModelError(
            f"Every candidate failed. With {spec.labels[0]}: {found[spec.labels[0]].failure}"
        )
    winner = max(trained, key=lambda label: (found[label].robust, found[label].clean))
    place = spec.labels.index(winner)
    training, candidate = spec.trainings[place], read_spec(run, spec.candidates[place])
    assert isinstance(candidate, CandidateSpec)
    source = run.stage(candidate.key)
    if candidate.training.key != training.key:
        training = training.in_folder(run)
        source = run.stage(training.key)
        context.folder.write_trial_keys([training.key])  # No plan names it, and it must not be cleaned away.
        if source.record() is None:
            write_atomically(source.spec_file, training.model_dump_json())
            raise StagesNeededError([PlannedStage(key=training.key, label="the training")], 0)
    result = _model_result(record := source.record(), source.path.name)
    assert record is not None
    note(record.reads)
    for file in source.path.glob("*.safetensors"):
        if not source.is_damaged(file):
            write_atomically(context.folder.path / file.name, file.read_bytes())
    selection = Contest(candidates=found, winner=winner)
    return result.model_copy(update={"validation": None, "selection": selection}), record.pace, record.seconds


def _model_result(record: Record | None, key: str) -> ModelResult:
    if record is None or not isinstance(record.result, ModelResult):
        raise InputError(f"The result of {key} is gone. Run the command again.")
    return record.result
