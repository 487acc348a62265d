"""Using the epoch that a training did not keep, from the file that it left beside its model."""

from pathlib import Path
from typing import Literal

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import ModelResult
from robustbench_nas.stages.specs import EpochSpec
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.validation.diagnosis import for_another_epoch


def epoch_file(training: StageFolder, result: ModelResult, epoch: Literal["best", "last"]) -> Path:
    is_kept = epoch_number(result, epoch) == result.kept_epoch
    return training.model_file if is_kept else training.model_file.with_stem(epoch)


def epoch_number(result: ModelResult, epoch: Literal["best", "last"]) -> int | None:
    return result.best_epoch if epoch == "best" else len(result.epochs)


def take_epoch(run: RunFolder, spec: EpochSpec) -> ModelResult:
    """Make that epoch's weights this stage's model."""
    training = run.stage(spec.training)
    record = training.record()
    if record is None or not isinstance(result := record.result, ModelResult):
        raise InputError(f"The result of {spec.training} is gone. Run the command again.")
    number, file = epoch_number(result, spec.epoch), epoch_file(training, result, spec.epoch)
    if number is None or not file.exists() or training.is_damaged(file):
        why = (
            "an earlier rbnas stored only the kept one"
            if result.best_epoch is None
            else f"{file} is gone or damaged"
        )
        raise InputError(
            f"The weights of this training's {spec.epoch} epoch are not stored: {why}. "
            f"To train it again and store both, delete {training.record_file} and run the command again."
        )
    write_atomically(run.stage(spec.key).model_file, file.read_bytes())
    loss = result.held_out_loss if number == result.kept_epoch else None
    return result.model_copy(
        update={"kept_epoch": number, "held_out_loss": loss, "warnings": for_another_epoch(result, number)}
    )
