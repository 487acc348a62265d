"""An evaluation as a grid, so that it is stored, resumes, and runs on several workers."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
from rich.console import Console

from robustbench_nas.api.arguments import Arguments
from robustbench_nas.api.runs import Run, plan_grid
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Row
from robustbench_nas.core.paths import PathLike, user_path
from robustbench_nas.core.request import Request
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.evaluator import Judged, Receiver
from robustbench_nas.evaluation.measurements.protocol import Finding
from robustbench_nas.evaluation.pools import Columns
from robustbench_nas.evaluation.result import AttackRun, Evaluation, summarise
from robustbench_nas.execution.options import Execution
from robustbench_nas.grids.grid import resolve_grid
from robustbench_nas.grids.reading import Document
from robustbench_nas.reporting.report import Report
from robustbench_nas.stages.inputs import open_data
from robustbench_nas.store.arrays import read_arrays

_GRID = "rbnas evaluate"


class Checkpoint(NamedTuple):
    model: Any
    weights: str | None
    label: str


@dataclass(frozen=True)
class Subjects:
    """The models and the data, as names or objects."""

    checkpoints: Sequence[Checkpoint]
    dataset: Any
    limit: int | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    stand_in: Any = None


@dataclass(frozen=True)
class StoredEvaluation:
    run: Run
    report: Report
    """Of its own rows, without any that earlier commands left in the folder."""
    failures: list[str]

    @property
    def rows(self) -> Sequence[Row]:
        return self.run.plan.tables[0].rows

    @property
    def images(self) -> Images:
        return open_data(self.run.plan.specs[self.rows[0].runs[0].clean].data, self.run.execution.data_dir)[1]

    def evaluation(self, rows: Sequence[Row]) -> Evaluation:
        """The rows are one model's, under one threat model or several."""
        runs, findings = [], dict[tuple[str, ThreatModel], Finding]()
        for row in rows:
            (stages,) = row.runs
            for column, key in stages.attacks.items():
                name = stages.targeted.get(column, column)
                runs.append(AttackRun(name, row.threat, column in stages.targeted, Judged(*self._read(key))))
            findings |= {
                (name, row.threat): Finding(*self._read(key)) for name, key in stages.measurements.items()
            }
        return summarise(self.images.labels, Judged(*self._read(rows[0].runs[0].clean)), runs, findings)

    def give_images(self, receive: Receiver) -> None:
        """Those that the attacks broke, the untargeted ones first."""
        runs = [row.runs[0] for row in self.rows]
        attacks = [(column in run.targeted, key) for run in runs for column, key in run.attacks.items()]
        for _, key in sorted(attacks, key=lambda attack: attack[0]):
            for arrays in map(read_arrays, self.run.folder.stage(key).images_files):
                rows = torch.from_numpy(arrays["rows"])
                receive(rows, torch.from_numpy(arrays["images"]), torch.ones_like(rows, dtype=torch.bool))

    def _read(self, key: str) -> tuple[Any, Columns]:
        stage = self.run.folder.stage(key)
        if (record := stage.record()) is None:
            raise InputError(f"The result of {key} is gone. Run the command again.")
        arrays = read_arrays(stage.per_image_file)
        return record.result, {name: torch.from_numpy(values) for name, values in arrays.items()}


@contextmanager
def stored_evaluation(
    subjects: Subjects,
    request: Request,
    execution: Execution,
    out: PathLike | None,
    command: str,
    console: Console | None = None,
) -> Iterator[StoredEvaluation]:
    """Without `out`, its folder lasts until the block ends."""
    rows = {
        f"{number}": {
            "models": [one.model],
            "weights": one.weights,
            "label": one.label,
            **threat.model_dump(),
        }
        for number, (threat, one) in enumerate(product(request.threats, subjects.checkpoints), start=1)
    }
    keys = request.grid_keys() | {
        "dataset": subjects.dataset,
        "test_images": subjects.limit,
        "mean": subjects.mean,
        "std": subjects.std,
        "stand_in": subjects.stand_in,
        "pretrained": True,
        "ranking_attack": "",
        "per_class": True,
        "threads": execution.threads,
        "tables": {"evaluation": {"title": "Accuracy under each attack", "show_cost": False, "rows": rows}},
    }
    arguments = Arguments(lone_split="test")
    grid = resolve_grid(
        Document(arguments.layer(keys, "The arguments"), Path(_GRID)), None, {}, [int(request.seed)]
    )
    with ExitStack() as stack:
        quiet = stack.enter_context(arguments.calling(progress=False, stored=out is not None))
        folder = user_path(out or stack.enter_context(tempfile.TemporaryDirectory(prefix="rbnas-")))
        run = plan_grid(grid, (), folder, execution)
        run.plan.adds_up = True
        if console:
            run.estimate(console)
        failed = run.start(command, console or quiet).failed
        if out:
            run.report()
        yield StoredEvaluation(run, run.own_report(), [failure.message for failure in failed.values()])
