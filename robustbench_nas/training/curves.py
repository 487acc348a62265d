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
        file = stack.enter_context((folder / "curves.csv").open("w", encoding="utf-8", newline=""))
        table = csv.DictWriter(file, ["epoch", "lr", *Epoch.model_fields], lineterminator="\n")
        table.writeheader()
        board = None
        if settings.tensorboard:
            check_tensorboard(settings)
            from torch.utils.tensorboard import SummaryWriter  # It is an extra, and slow to import.

            # The purge hides what an interrupted attempt wrote.
            board = stack.enter_context(SummaryWriter(str(folder / "tensorboard"), purge_step=0))

        def write(number: int, epoch: Epoch) -> None:
            values = {"lr": settings.learning_rate((number - 0.5) / settings.epochs)}
            values |= epoch.model_dump(exclude_none=True)
            table.writerow({"epoch": number} | values)
            file.flush()
            if board:
                for name, value in values.items():
                    board.add_scalar(name, value, number)
                board.flush()

        for number, epoch in enumerate(earlier, start=1):
            write(number, epoch)
        yield write
