"""A training's curves, written while it runs: curves.csv, and TensorBoard's events if they are asked for."""

import csv
from collections.abc import Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import Epoch
from robustbench_nas.training.settings import TrainSettings


def check_tensorboard(settings: TrainSettings) -> None:
    if settings.tensorboard and not find_spec("tensorboard"):
        raise InputError("train.tensorboard needs TensorBoard: pip install 'robustbench-nas[tensorboard]'")


class Curves(ExitStack):
    """They follow the epochs that they are given, even if the training has gone back."""

    def __init__(self, folder: Path, settings: TrainSettings) -> None:
        super().__init__()
        self._folder, self._settings = folder, settings
        self._board: Any = None
        self._lines: list[dict[str, float]] = []

    def write(self, epochs: Sequence[Epoch]) -> None:
        self._folder.mkdir(parents=True, exist_ok=True)
        if len(epochs) <= len(self._lines) or not self._lines:
            self._start_anew()
        for number, epoch in list(enumerate(epochs, start=1))[len(self._lines) :]:
            values = {"lr": self._settings.learning_rate((number - 0.5) / self._settings.epochs)}
            values |= epoch.model_dump(exclude={"logged"}, exclude_none=True) | epoch.logged
            self._lines.append({"epoch": number} | values)
            if self._board:
                for name, value in values.items():
                    self._board.add_scalar(name, value, number)
                self._board.flush()
        _write_table(self._folder / "curves.csv", self._lines)

    def _start_anew(self) -> None:
        self.close()
        self._lines.clear()
        if self._settings.tensorboard:
            check_tensorboard(self._settings)
            from torch.utils.tensorboard import SummaryWriter  # It is an extra, and slow to import.

            # The purge hides what an earlier attempt wrote.
            self._board = self.enter_context(SummaryWriter(str(self._folder / "tensorboard"), purge_step=0))


def _write_table(file: Path, lines: Sequence[dict[str, float]]) -> None:
    """It is written anew, since a defense may begin a curve in any epoch."""
    names = dict.fromkeys(
        ["epoch", "lr", "loss", "clean", "robust", *(name for line in lines for name in line)]
    )
    with file.open("w", encoding="utf-8", newline="") as text:
        table = csv.DictWriter(text, names, lineterminator="\n")
        table.writeheader()
        table.writerows(lines)
