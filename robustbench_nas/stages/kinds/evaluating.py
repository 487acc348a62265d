"""The stages that evaluate a finished model: attacks and other measurements."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Literal

import torch
from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Target
from robustbench_nas.core.results import Outcome, ShardResult
from robustbench_nas.core.threat import ThreatModel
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
from robustbench_nas.stages.context import Computed, Context
from robustbench_nas.stages.inputs import finished_model, open_data
from robustbench_nas.stages.specs import Planned, Stage
from robustbench_nas.stages.work import Passes, passes_of
from robustbench_nas.store.arrays import read_arrays, write_arrays
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.choosing.defaults import is_large

_MOST_SHARDS = 16  # Each opens the model and classifies all clean images anew.
_EXAMINING_PASSES, _PROBING_PASSES = 30, 150
_EXAMPLES = 6


class _Attacking(Stage):
    model: str
    see_through: bool | None = None
    """Whether attacks get past a mask on the model's gradients. None means yes, on a network of ours.

    Those have no mask, so their stored outcomes stay valid. A user's model may have one.
    """
    stand_in: str | None = None
    averaged_passes: int | None = None
    batch_size: int | None = None
    seed: int

    def _passes(self, planned: Planned, model: str, each: float, once: float = 0) -> list[Passes]:
        """Counts as if every image took `each` pass. An attack skips those that are already wrong."""
        images = len(open_data(self.data, planned.data_dir)[1])
        passes = each + 0.4 + (once + _EXAMINING_PASSES) / images
        return [Passes.over(planned.workload(model), images, passes, self.batch_size)]


class EvaluateSpec(_Attacking):
    kind: Literal["evaluate"] = "evaluate"
    attack: Component | None
    """None stands for clean accuracy and the checks of the model itself."""
    source: str | None = None
    """The model on which a black-box attack makes its examples."""
    attacker: str | None = None
    """The training whose learned attacker makes them."""
    threat: ThreatModel
    target: Target | None = None
    counts_passes: bool = False
    keeps_images: bool = False

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.model, self.source, self.attacker, self.stand_in))))

    def run(self, context: Context) -> Computed:
        _, images = open_data(self.data, context.data_dir)
        if self.attack is None:
            return Computed(_clean(self, images, context))
        folders = [
            context.run.stage(shard.in_folder(context.run).key) for shard in self.shards(context.data_dir)
        ]
        shards = list(filter(None, (folder.record() for folder in folders)))
        is_joined = bool(shards) and len(shards) == len(folders)
        with _attacking(self, images, context) as (session, attack, extras):
            columns = _joined(folders) if is_joined else attack_pools(session, attack, extras)
            outcome, per_image = outcome_of(session, attack, extras, columns)
        pace, seconds = extras.stopwatch.pace, context.checkpoints.seconds()
        if is_joined:
            if folders[0].examples_file.exists():
                write_atomically(context.folder.examples_file, folders[0].examples_file.read_bytes())
            paces = [shard.pace for shard in shards if shard.pace]
            pace, seconds = median(paces) if paces else None, seconds + sum(shard.seconds for shard in shards)
        _store(context.folder.per_image_file, per_image)
        # Under the name that the grid gave, since a path would tie the result to one folder.
        name = describe(self.attack) + TARGETED * (self.target is not None)
        return Computed(outcome.model_copy(update={"attack": name}), pace=pace, seconds=seconds)

    def cost(self, planned: Planned) -> list[Passes]:
        if self.attack is None:
            return self._passes(planned, self.model, 0, _PROBING_PASSES)
        # Under a large eps, most networks are rugged enough to keep the cascade going for longer.
        is_long = self.attack.name == "cascade" and is_large(self.threat)
        return self._passes(planned, self.source or self.model, (1 + is_long) * passes_of(self.attack) + 0.4)

    def shards(self, data_dir: Path | None) -> list["ShardSpec"]:
        """Cuts it by its data alone, so that a run may go on with other workers."""
        _, images = open_data(self.data, data_dir)
        starts = [int(rows[0]) for rows in pools(len(images), image_shape(images))]
        if len(starts) == 1 or self.attack is None or self.keeps_images:
            return []
        ends = [*starts[:: math.ceil(len(starts) / _MOST_SHARDS)], len(images)]
        return [
            ShardSpec(data=self.data, threads=self.threads, evaluation=self, start=start, stop=stop)
            for start, stop in pairwise(ends)
        ]


class ShardSpec(Stage):
    """Some pools of a large evaluation, which another worker attacks meanwhile."""

    kind: Literal["share"] = "share"
    evaluation: EvaluateSpec
    start: int
    stop: int

    @property
    def parents(self) -> tuple[str, ...]:
        return self.evaluation.parents

    def run(self, context: Context) -> Computed:
        _, images = open_data(self.data, context.data_dir)
        with _attacking(self.evaluation, images, context) as (session, attack, extras):
            columns = attack_pools(session, attack, extras, range(self.start, self.stop))
        _store(context.folder.per_image_file, columns)
        return Computed(ShardResult(), pace=extras.stopwatch.pace)


class MeasureSpec(_Attacking):
    kind: Literal["measure"] = "measure"
    measurement: Component
    threat: ThreatModel
    fingerprint: str
    """That of the files which it reads."""

    @property
    def parents(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(filter(None, (self.model, self.stand_in))))

    def run(self, context: Context) -> Computed:
        (info, images), measurement = (
            open_data(self.data, context.data_dir),
            open_measurement(self.measurement),
        )
        job = Job(self.data.dataset, info, self.data.limit, context.progress, context.checkpoints)
        if measurement.fingerprint(job) != self.fingerprint:
            raise InputError(
                f"The files of {self.measurement.name} changed after the run was planned. Run it again."
            )
        with opened(_model(self.model, context), images, self.threat, _conditions(self, context)) as session:
            measured, per_image = measurement.run(session, job)
        _store(context.folder.per_image_file, per_image)
        return Computed(measured)

    def cost(self, planned: Planned) -> list[Passes]:
        return self._passes(planned, self.model, open_measurement(self.measurement).passes)


def _model(key: str, context: Context) -> nn.Module:
    return finished_model(context.run, key, context.data_dir).to(context.device)


def _joined(shards: list[StageFolder]) -> Columns:
    arrays = [read_arrays(shard.per_image_file) for shard in shards]
    return {name: torch.cat([torch.from_numpy(part[name]) for part in arrays]) for name in arrays[0]}


def _clean(spec: EvaluateSpec, images: Images, context: Context) -> Outcome:
    with opened(_model(spec.model, context), images, spec.threat, _conditions(spec, context)) as session:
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
        if spec.keeps_images:
            _store(context.folder.images_file(int(rows[0])), {"rows": rows[broken], "images": x_adv[broken]})
        if rows[0] == 0:
            few = broken.nonzero()[:_EXAMPLES, 0]
            shown = {"clean": images.batch(few, "cpu") if len(few) else x_adv[few], "adversarial": x_adv[few]}
            _store(
                context.folder.examples_file, {"rows": few} | {name: x.half() for name, x in shown.items()}
            )

    with ExitStack() as stack:
        session = stack.enter_context(opened(_model(spec.model, context), images, spec.threat, conditions))
        if spec.attacker:
            attack = with_attacker_from(context.run.stage(spec.attacker).model_file, attack)
        if spec.source:
            plain = replace(conditions, stand_in=None)
            source = stack.enter_context(opened(_model(spec.source, context), images, spec.threat, plain))
        if spec.target is not None:
            targets = choose_targets(spec.target, images.labels, session.classes, spec.seed)
        extras = Extras(
            source=source,
            targets=targets,
            counts_passes=spec.counts_passes,
            receive=keep,
            needs_strong_images=spec.keeps_images,
            progress=context.progress,
            saver=context.checkpoints,
        )
        yield session, attack, extras


def _conditions(spec: _Attacking, context: Context) -> Conditions:
    return Conditions(
        seed=spec.seed,
        device=context.device,
        batch_size=spec.batch_size,
        see_through=spec.see_through is not False,
        stand_in=_model(spec.stand_in, context) if spec.stand_in else None,
        averaged_passes=spec.averaged_passes,
    )


def _store(file: Path, columns: Columns) -> None:
    write_arrays(file, {name: values.numpy() for name, values in columns.items()})
