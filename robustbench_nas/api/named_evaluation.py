"""Evaluating models that are named, as the command names them."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from rich.console import Console

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.core.manifest import CERTIFY, ImageSet
from robustbench_nas.core.request import ModelsUnderTest, Request
from robustbench_nas.core.robustbench import AUTOATTACK, STRONG_ATTACKS, Placing, placing
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import load_split, open_dataset, resolve_dataset
from robustbench_nas.data.image_sets import describe_test_images
from robustbench_nas.evaluation.examples import collecting
from robustbench_nas.evaluation.in_memory import InMemory
from robustbench_nas.evaluation.result import Evaluation
from robustbench_nas.evaluation.session import Conditions
from robustbench_nas.execution.display import progress_bars
from robustbench_nas.execution.options import Execution
from robustbench_nas.models.io.checkpoints import split_key
from robustbench_nas.models.io.loading import open_model
from robustbench_nas.models.zoo.robustbench import refuse_ambiguous
from robustbench_nas.runtime.devices import pick_device

if TYPE_CHECKING:
    from robustbench_nas.api.stored_evaluation import StoredEvaluation


class Evaluated(NamedTuple):
    model: str
    dataset: str
    threat: ThreatModel
    result: Evaluation
    images: ImageSet

    @property
    def placing(self) -> Placing | None:
        result = self.result
        faced = {name.partition(":")[0] for name in result.attack_accuracy}
        if result.unreliable or faced.isdisjoint(STRONG_ATTACKS):
            return None
        is_standard = AUTOATTACK in result.attack_accuracy
        return placing(
            self.images, self.threat, result.robust_accuracy, result.interval, is_standard=is_standard
        )


def evaluate_named(
    under_test: ModelsUnderTest,
    request: Request,
    execution: Execution,
    out: Path | None,
    save_images: Path | None,
    command: str,
    console: Console,
    *,
    needs_workers: bool,
) -> tuple[list[Evaluated], "StoredEvaluation | None"]:
    """Evaluates in memory if no folder or report is needed. There are no results if a stage failed."""
    is_single = len(under_test.checkpoints) * len(request.threats) == 1
    if save_images and not is_single:
        raise InputError("--save-images is for one model at one eps. Give each a command of its own.")
    if is_single and not (out or set(request.measurements) - {CERTIFY} or needs_workers):
        return [_in_memory(under_test, request, execution, save_images, console)], None
    # Planning and reports take a second to import, and an evaluation in memory needs neither.
    from robustbench_nas.api.stored_evaluation import stored_evaluation

    with stored_evaluation(under_test, request, execution, out, command, console) as stored:
        if stored.failures:
            return [], stored
        if save_images:
            with collecting(stored.images, save_images) as receive:
                stored.give_images(receive)
        return [
            Evaluated(
                row.network,
                row.dataset,
                row.threat,
                stored.evaluation([row]),
                stored.run.plan.test_sets[row.test_set],
            )
            for row in stored.rows
        ], stored


def _in_memory(
    under_test: ModelsUnderTest,
    request: Request,
    execution: Execution,
    save_images: Path | None,
    console: Console,
) -> Evaluated:
    """Evaluates one model under one threat model, with all the threads of this process."""
    ((name, file, label),), (threat,) = under_test.checkpoints, request.threats
    refuse_ambiguous(name, threat)
    weights = Path(file) if file else None
    evaluation = InMemory(request, split_key(weights or Path(name))[0])
    device = pick_device(execution.device)
    data = open_dataset(component := resolve_dataset(under_test.dataset), execution.data_dir, afresh=True)
    opening = partial(
        open_model,
        dataset=data,
        weights=weights,
        mean=under_test.mean,
        std=under_test.std,
        size=NetworkSize(),
    )
    with ExitStack() as stack:
        model, images = opening(name), load_split(data, "test", under_test.limit)
        conditions = Conditions.of(
            request, device, opening(under_test.stand_in) if under_test.stand_in else None
        )
        receive = stack.enter_context(collecting(images, save_images)) if save_images else None
        progress = stack.enter_context(progress_bars(console))
        result = evaluation.run(model, images, conditions, progress, receive)
    return Evaluated(
        label, data.info.name, threat, result, describe_test_images(component, data, len(images))
    )
