"""An evaluation as a grid, so that it is stored, resumes, and runs on several workers."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any

import torch
from rich.console import Console

from robustbench_nas.api.arguments import Arguments
from robustbench_nas.api.runs import Run, plan_grid
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Row
from robustbench_nas.core.paths import PathLike, user_path
from robustbench_nas.core.request import ModelsUnderTest, Request
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.evaluator import Receiver, StepResult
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


@dataclass(frozen=True)
class StoredEvaluation:
    run: Run
    report: Report
    """The report of this evaluation's own rows, without any that earlier commands left in the folder."""
    failures: list[str]

    @property
    def rows(self) -> Sequence[Row]:
        return self.run.plan.tables[0].rows

    @property
    def images(self) -> Images:
        return open_data(self.run.plan.specs[self.rows[0].runs[0].clean].data, self.run.execution.data_dir)[1]

    def evaluation(self, rows: Sequence[Row]) -> Evaluation:
        """Reads the stored results of `rows`, which are one model's, under one threat model or several."""
        runs, findings = [], dict[tuple[str, ThreatModel], Finding]()
        for row in rows:
            (stages,) = row.runs
            for column, key in stages.attacks.items():
                name = stages.targeted.get(column, column)
                runs.append(
                    AttackRun(name, row.threat, column in stages.targeted, StepResult(*self._read(key)))
                )
            findings |= {
                (name, row.threat): Finding(*self._read(key)) for name, key in stages.measurements.items()
            }
        return summarise(self.images.labels, StepResult(*self._read(rows[0].runs[0].clean)), runs, findings)

    def give_images(self, receive: Receiver) -> None:
        """Hands `receive` the images that the attacks broke, the untargeted attacks' first."""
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
    under_test: ModelsUnderTest,
    request: Request,
    execution: Execution,
    out: PathLike | None,
    command: str,
    console: Console | None = None,
    arguments: Arguments | None = None,
) -> Iterator[StoredEvaluation]:
    """Runs the evaluation as a grid. Without `out`, its folder lasts until the block ends.

    `arguments` are those that named the objects in `request`, if it has any.
    """
    rows = {
        f"{number}": {
            "models": [one.model],
            "weights": one.weights,
            "label": one.label,
            "norm": threat.written,
            "eps": threat.eps,
            "sigma": threat.smoothing and threat.smoothing.sigma,
        }
        for number, (threat, one) in enumerate(product(request.threats, under_test.checkpoints), start=1)
    }
    keys = request.grid_keys() | {
        "dataset": under_test.dataset,
        "test_images": under_test.limit,
        "mean": under_test.mean,
        "std": under_test.std,
        "stand_in": under_test.stand_in,
        "pretrained": True,
        "ranking_attack": "",
        "per_class": True,
        "threads": execution.threads,
        "tables": {"evaluation": {"title": "Accuracy under each attack", "show_cost": False, "rows": rows}},
    }
    arguments = arguments or Arguments(lone_split="test")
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
