"""A training's curves, written while it runs: curves.csv, and TensorBoard's events if they are asked for."""

import csv
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import Epoch
from robustbench_nas.training.settings import TrainSettings


def check_tensorboard(settings: TrainSettings) -> None:
    if settings.tensorboard and not find_spec("tensorboard"):
        raise InputError("train.tensorboard needs TensorBoard: pip install 'robustbench-nas[tensorboard]'")


@contextmanager
def curves_in(
    folder: Path, settings: TrainSettings, earlier: Sequence[Epoch]
) -> Iterator[Callable[[int, Epoch], None]]:
    """Gives `write(number, epoch)`, with epochs counted from 1. The curves start anew from `earlier`."""
    folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        board, lines = None, list[dict[str, float]]()
        if settings.tensorboard:
            check_tensorboard(settings)
            from torch.utils.tensorboard import SummaryWriter  # It is an extra, and slow to import.

            # The purge hides what an interrupted attempt wrote.
            board = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=0))

        def add(number: int, epoch: Epoch) -> None:
            values = {"lr": settings.learning_rate((number - 0.5) / settings.epochs)}
            values |= epoch.model_dump(exclude={"logged"}, exclude_none=True) | epoch.logged
            lines.append({"epoch": number} | values)
            if board:
                for name, value in values.items():
                    board.add_scalar(name, value, number)
                board.flush()

        def write(number: int, epoch: Epoch) -> None:
            add(number, epoch)
            _write_table(folder / "curves.csv", lines)

        for number, epoch in enumerate(earlier, start=1):
            add(number, epoch)
        _write_table(folder / "curves.csv", lines)
        yield write


def _write_table(file: Path, lines: Sequence[dict[str, float]]) -> None:
    """It is written anew, since a defense may begin a curve in any epoch."""
    names = dict.fromkeys(
        ["epoch", "lr", "loss", "clean", "robust", *(name for line in lines for name in line)]
    )
    with file.open("w", encoding="utf-8", newline="") as text:
        table = csv.DictWriter(text, names, lineterminator="\n")
        table.writeheader()
        table.writerows(lines)
