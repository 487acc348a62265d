"""Computing the stages that evaluate a finished model: attacks and other measurements."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from statistics import median

import torch
from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import Measured, Outcome
from robustbench_nas.data.datasets import open_dataset, reading_of
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.attacker_files import with_attacker_from
from robustbench_nas.evaluation.batching import image_shape, pools
from robustbench_nas.evaluation.evaluator import Extras, attack_pools, describe, outcome_of
from robustbench_nas.evaluation.measurements.protocol import Job, open_measurement
from robustbench_nas.evaluation.pools import Columns
from robustbench_nas.evaluation.probes.inspection import inspect_in
from robustbench_nas.evaluation.session import Conditions, Session, opened
from robustbench_nas.evaluation.targets import TARGETED, choose_targets
from robustbench_nas.stages.inputs import finished_model, open_data
from robustbench_nas.stages.specs import EvaluateSpec, MeasureSpec, ShardSpec
from robustbench_nas.store.arrays import read_arrays, write_arrays
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.loop.checkpoints import Checkpoints

_MOST_SHARDS = 16  # Each opens the model and classifies all clean images anew.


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


def evaluate_stage(spec: EvaluateSpec, context: Context) -> tuple[Outcome, float | None, float]:
    """Computes an outcome. Also returns the seconds that it took for an image, and those in all."""
    _, images = open_data(spec.data, context.data_dir)
    if spec.attack is None:
        return _clean(spec, images, context), None, context.checkpoints.seconds()
    folders = [context.run.stage(shard.in_folder(context.run).key) for shard in shards_of(spec, images)]
    shards = list(filter(None, (folder.record() for folder in folders)))
    is_joined = bool(shards) and len(shards) == len(folders)
    with _attacking(spec, images, context) as (session, attack, extras):
        columns = _joined(folders) if is_joined else attack_pools(session, attack, extras)
        outcome, per_image = outcome_of(session, attack, extras, columns)
    pace, seconds = extras.stopwatch.pace, context.checkpoints.seconds()
    if is_joined:
        paces = [shard.pace for shard in shards if shard.pace]
        pace, seconds = median(paces) if paces else None, seconds + sum(shard.seconds for shard in shards)
    _store(context.folder.per_image_file, per_image)
    # Under the name that the grid gave, since a path would tie the result to one folder.
    name = describe(spec.attack) + TARGETED * (spec.target is not None)
    return outcome.model_copy(update={"attack": name}), pace, seconds


def shards_of(spec: EvaluateSpec, images: Images) -> list[ShardSpec]:
    """Cuts an evaluation into shards by its data alone, so that a run may go on with other workers."""
    starts = [int(rows[0]) for rows in pools(len(images), image_shape(images))]
    if len(starts) == 1 or spec.attack is None or spec.keeps_images:
        return []
    ends = [*starts[:: math.ceil(len(starts) / _MOST_SHARDS)], len(images)]
    return [
        ShardSpec(data=spec.data, threads=spec.threads, evaluation=spec, start=start, stop=stop)
        for start, stop in pairwise(ends)
    ]


def shard_stage(spec: ShardSpec, context: Context) -> float | None:
    """Attacks one shard, and returns the seconds that it took for an image."""
    with _attacking(spec.evaluation, open_data(spec.data, context.data_dir)[1], context) as (
        session,
        attack,
        extras,
    ):
        _store(
            context.folder.per_image_file, attack_pools(session, attack, extras, range(spec.start, spec.stop))
        )
    return extras.stopwatch.pace


def _joined(shards: list[StageFolder]) -> Columns:
    arrays = [read_arrays(shard.per_image_file) for shard in shards]
    return {name: torch.cat([torch.from_numpy(part[name]) for part in arrays]) for name in arrays[0]}


def _clean(spec: EvaluateSpec, images: Images, context: Context) -> Outcome:
    with opened(context.model(spec.model), images, spec.threat, _conditions(spec, context)) as session:
        _store(context.folder.per_image_file, {"label": images.labels, "predicted": session.clean.predicted})
        outcome = inspect_in(session)
    reading = reading_of(open_dataset(spec.data.dataset, context.data_dir))
    return outcome.model_copy(
        update={"warnings": tuple(dict.fromkeys([*outcome.warnings, *reading.warnings]))}
    )


@contextmanager
def _attacking(
    spec: EvaluateSpec, images: Images, context: Context
) -> Iterator[tuple[Session, Component, Extras]]:
    conditions, attack, source, targets = _conditions(spec, context), spec.attack, None, None
    assert attack is not None

    def keep(rows: Tensor, x_adv: Tensor, broken: Tensor) -> None:
        _store(context.folder.images_file(int(rows[0])), {"rows": rows[broken], "images": x_adv[broken]})

    with ExitStack() as stack:
        session = stack.enter_context(opened(context.model(spec.model), images, spec.threat, conditions))
        if spec.attacker:
            attack = with_attacker_from(context.run.stage(spec.attacker).model_file, attack)
        if spec.source:
            plain = replace(conditions, stand_in=None)
            source = stack.enter_context(opened(context.model(spec.source), images, spec.threat, plain))
        if spec.target is not None:
            targets = choose_targets(spec.target, images.labels, session.classes, spec.seed)
        extras = Extras(
            source=source,
            targets=targets,
            counts_passes=spec.counts_passes,
            receive=keep if spec.keeps_images else None,
            needs_strong_images=spec.keeps_images,
            progress=context.progress,
            saver=context.checkpoints,
        )
        yield session, attack, extras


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
