"""Computing the stages that judge a finished model: attacks and other measurements."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import Measured, Outcome
from robustbench_nas.core.stopwatch import Stopwatch
from robustbench_nas.data.datasets import open_dataset, reading_of
from robustbench_nas.evaluation.attacker_files import with_attacker_from
from robustbench_nas.evaluation.evaluator import Extras, attack_in, describe
from robustbench_nas.evaluation.measurements.protocol import Job, open_measurement
from robustbench_nas.evaluation.pools import Columns
from robustbench_nas.evaluation.probes.inspection import inspect_in
from robustbench_nas.evaluation.session import Conditions, opened
from robustbench_nas.evaluation.targets import TARGETED, choose_targets
from robustbench_nas.stages.inputs import finished_model, open_data
from robustbench_nas.stages.specs import EvaluateSpec, MeasureSpec
from robustbench_nas.store.arrays import write_arrays
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.checkpoints import Checkpoints


@dataclass(frozen=True)
class Context:
    """What a stage is computed with."""

    run: RunFolder
    folder: StageFolder
    device: torch.device
    data_dir: Path | None
    checkpoints: Checkpoints
    progress: Callable[[float], None]

    def model(self, key: str) -> nn.Module:
        return finished_model(self.run, key, self.data_dir).to(self.device)


def evaluate_stage(spec: EvaluateSpec, context: Context) -> tuple[Outcome, float | None]:
    """The outcome, and the seconds that it took for an image."""
    _, images = open_data(spec.data, context.data_dir)
    conditions, stopwatch = _conditions(spec, context), Stopwatch()
    with ExitStack() as stack:
        session = stack.enter_context(opened(context.model(spec.model), images, spec.threat, conditions))
        if spec.attack is None:
            _store(
                context.folder.per_image_file, {"label": images.labels, "predicted": session.clean.predicted}
            )
            outcome, reading = (
                inspect_in(session),
                reading_of(open_dataset(spec.data.dataset, context.data_dir)),
            )
            warnings = tuple(dict.fromkeys([*outcome.warnings, *reading.warnings]))
            return outcome.model_copy(update={"warnings": warnings}), None
        attack, source, targets = spec.attack, None, None
        if spec.attacker:
            attack = with_attacker_from(context.run.stage(spec.attacker).model_file, attack)
        if spec.source:
            plain = replace(conditions, stand_in=None)
            source = stack.enter_context(opened(context.model(spec.source), images, spec.threat, plain))
        if spec.target is not None:
            targets = choose_targets(spec.target, images.labels, session.classes, spec.seed)

        def keep(rows: Tensor, x_adv: Tensor, broken: Tensor) -> None:
            _store(context.folder.images_file(int(rows[0])), {"rows": rows[broken], "images": x_adv[broken]})

        extras = Extras(
            source=source,
            targets=targets,
            counts_passes=spec.counts_passes,
            receive=keep if spec.keeps_images else None,
            needs_strong_images=spec.keeps_images,
            progress=context.progress,
            saver=context.checkpoints,
            stopwatch=stopwatch,
        )
        outcome, per_image = attack_in(session, attack, extras)
    _store(context.folder.per_image_file, per_image)
    # Under the name that the grid gave, since a path would tie the result to one folder.
    name = describe(spec.attack) + TARGETED * (spec.target is not None)
    return outcome.model_copy(update={"attack": name}), stopwatch.pace


def measure_stage(spec: MeasureSpec, context: Context) -> Measured:
    (info, images), measurement = open_data(spec.data, context.data_dir), open_measurement(spec.measurement)
    job = Job(spec.data.dataset, info, spec.data.limit, context.progress, context.checkpoints)
    if measurement.fingerprint(job) != spec.fingerprint:
        raise InputError(
            f"The files of {spec.measurement.name} changed after the run was planned. Run it again."
        )
    with opened(context.model(spec.model), images, spec.threat, _conditions(spec, context)) as session:
        measured, per_image = measurement.run(session, job)
    _store(context.folder.per_image_file, per_image)
    return measured


def _conditions(spec: EvaluateSpec | MeasureSpec, context: Context) -> Conditions:
    return Conditions(
        seed=spec.seed,
        device=context.device,
        batch_size=spec.batch_size,
        see_through=spec.see_through is not False,
        stand_in=context.model(spec.stand_in) if spec.stand_in else None,
        averaged_passes=spec.averaged_passes,
    )


def _store(file: Path, columns: Columns) -> None:
    write_arrays(file, {name: values.numpy() for name, values in columns.items()})
