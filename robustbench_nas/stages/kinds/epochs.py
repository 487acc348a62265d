"""Using the epoch that a training did not keep, from the file that it left beside its model."""

from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Literal, cast

from torch import nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import ModelResult
from robustbench_nas.stages.context import Computed, Context
from robustbench_nas.stages.specs import (
    ModelStage,
    Stage,
    read_spec,
    result_of,
)
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.validation.diagnosis import for_another_epoch


class TrainedStage(ModelStage):
    """A stage whose model file comes from a training."""

    @abstractmethod
    def restored(self, run: RunFolder, file: Path) -> nn.Module:
        """Returns the network with the weights in `file`, which may be another epoch's."""

    def model(self, run: RunFolder, data_dir: Path | None) -> nn.Module:
        return self.restored(run, run.stage(self.key).model_file)


def epoch_file(training: StageFolder, result: ModelResult, epoch: Literal["best", "last"]) -> Path:
    is_kept = epoch_number(result, epoch) == result.kept_epoch
    return training.model_file if is_kept else training.model_file.with_stem(epoch)


def epoch_number(result: ModelResult, epoch: Literal["best", "last"]) -> int | None:
    return result.best_epoch if epoch == "best" else len(result.epochs)


class EpochSpec(ModelStage):
    """The best or the last epoch of a training, as a model of its own. Nothing is trained again."""

    kind: Literal["epoch"] = "epoch"
    training: str
    epoch: Literal["best", "last"]

    @property
    def parents(self) -> tuple[str, ...]:
        return (self.training,)

    def run(self, context: Context) -> Computed:
        training, result = (
            context.run.stage(self.training),
            result_of(context.run, self.training, ModelResult),
        )
        number, file = epoch_number(result, self.epoch), epoch_file(training, result, self.epoch)
        if number is None or not file.exists() or training.is_damaged(file):
            why = (
                "an earlier rbnas stored only the kept one"
                if result.best_epoch is None
                else f"{file} is gone or damaged"
            )
            raise InputError(
                f"The weights of this training's {self.epoch} epoch are not stored: {why}. "
                f"To train it again and store both, delete {training.record_file} and run the command again."
            )
        write_atomically(context.folder.model_file, file.read_bytes())
        loss = result.held_out_loss if number == result.kept_epoch else None
        taken = result.model_copy(
            update={
                "kept_epoch": number,
                "held_out_loss": loss,
                "warnings": for_another_epoch(result, number),
            }
        )
        return Computed(taken, context.folder.model_file)

    def model(self, run: RunFolder, data_dir: Path | None) -> nn.Module:
        return cast(TrainedStage, read_spec(run, self.training)).restored(run, run.stage(self.key).model_file)

    def origin(self, specs: Mapping[str, Stage]) -> ModelStage:
        return cast(ModelStage, specs[self.training]).origin(specs)
