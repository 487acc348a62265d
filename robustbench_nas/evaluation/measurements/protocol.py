"""What a measurement is. A user's is a function of a batch, and ours may work on the whole session."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import count
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.manifest import CERTIFY, DETAILS
from robustbench_nas.core.results import Measured
from robustbench_nas.core.text import counted
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.evaluation.pools import Columns, Part, Progress, Saver, by_pool
from robustbench_nas.evaluation.session import Session
from robustbench_nas.plugins.components import create, short_name

_OURS = ("distances", "corruptions", CERTIFY)


@dataclass(frozen=True)
class Job:
    """The test data that a session's images come from, and where to report and to save."""

    dataset: Component
    info: DataInfo
    limit: int | None = None
    progress: Progress = lambda _: None
    saver: Saver | None = None


class Finding(NamedTuple):
    measured: Measured
    per_image: Columns


class Measurement(ABC):
    passes: ClassVar[float] = 1
    """The rough number of gradient passes that it takes for a test image."""

    def keyed(self, threat: ThreatModel) -> ThreatModel:
        """Returns as much of `threat` as its result depends on. Rows that agree in that share one stage."""
        return threat

    def fingerprint(self, job: Job) -> str:
        """Returns a digest of the files that it reads. It refuses any that don't fit the data."""
        return ""

    @abstractmethod
    def run(self, session: Session, job: Job) -> Finding: ...


def open_measurement(component: Component) -> Measurement:
    plugin = create("measurements", component)
    return plugin if isinstance(plugin, Measurement) else _PerImage(plugin, _title(component))


@dataclass(frozen=True)
class _PerImage(Measurement):
    """Calls `function(model, x, y, threat, generator)` for each image's value, or a dict of such."""

    function: Any
    name: str

    def run(self, session: Session, job: Job) -> Finding:
        found = by_pool(session, partial(self._in_pool, session), job.progress, job.saver)
        measured = Measured(
            title=self.name,
            scope=f"{session.threat}, {counted(len(session.images), 'test image')}",
            figures={"": {title: float(values.double().mean()) for title, values in found.items()}},
            unit="percent" if all(values.dtype == torch.bool for values in found.values()) else "number",
            notes=("Means over the test images.",),
        )
        return Finding(measured, found)

    def _in_pool(self, session: Session, part: Part, batch_size: int) -> Columns:
        seed, batches = derive_seed(session.seed, "measurement"), []
        model = session.tested if session.threat.smoothing else session.tested.model
        for rows, x, y in zip(*(column.split(batch_size) for column in part[:3]), strict=True):
            generator = ImageGenerator(seed, rows.to(x.device))
            found = self.function(model, x.clone(), y.clone(), session.threat, generator)
            columns = found if isinstance(found, Mapping) and found else {"Mean": found}
            batches.append({str(title): self._checked(values, len(x)) for title, values in columns.items()})
        return {title: torch.cat([batch[title] for batch in batches]) for title in batches[0]}

    def _checked(self, values: object, images: int) -> Tensor:
        if not (isinstance(values, Tensor) and values.shape == (images,) and values.isfinite().all()):
            raise PluginError(
                f"The measurement {self.name!r} must return a tensor with one finite value for each image, "
                "or a dict of such tensors."
            )
        return values.detach().float() if values.dtype == torch.bfloat16 else values.detach()


def _title(component: Component) -> str:
    options = ",".join(f"{key}={value}" for key, value in component.options.items())
    return short_name(component) + (f":{options}" if options else "")


def by_table_name(measurements: Iterable[Component]) -> dict[str, Component]:
    """Names each measurement's table, whose name is also a file's. A number tells it from its namesakes."""
    named: dict[str, Component] = {}
    for component in {one.model_dump_json(): one for one in measurements}.values():
        is_ours = component.name in _OURS
        stem = component.name if is_ours else re.sub(r"[^A-Za-z0-9_-]+", "-", _title(component)).strip("_-")
        stem, taken = (
            stem[:60] or "measurement",
            {*map(str.lower, named), *DETAILS, *(() if is_ours else _OURS)},
        )
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        named[next(name for name in names if name.lower() not in taken)] = component
    return named
