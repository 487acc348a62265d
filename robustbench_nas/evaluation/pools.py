"""Working through the images pool by pool, so that memory stays flat and a stop loses one pool at most."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from robustbench_nas.evaluation.batching import pooled
from robustbench_nas.evaluation.model_under_test import Verdicts
from robustbench_nas.evaluation.session import Session

Columns = dict[str, Tensor]
"""Columns are results by their names. Most have a value for each image."""
Progress = Callable[[float], None]


class Part(NamedTuple):
    rows: Tensor
    """The pool's places among all images, on the CPU."""
    x: Tensor
    y: Tensor
    clean: Verdicts
    progress: Progress


class Saver(Protocol):
    def restore(self) -> dict[str, Any] | None: ...

    def due(self) -> bool: ...

    def save(self, state: dict[str, Any]) -> None: ...


def by_pool(
    session: Session,
    work: Callable[[Part, int], Columns],
    progress: Progress,
    saver: Saver | None,
    shard: range | None = None,
) -> Columns:
    """Joins the results of `work(part, batch_size)`. No pool's result depends on the pools before it."""
    clean, saved = session.clean, saver.restore() if saver else None
    span = shard or range(len(session.images))
    done, columns = (saved["done"], saved["columns"]) if saved else (span.start, {})

    def report(first: int, size: int, part: float) -> None:
        progress((first - span.start + part * size) / len(span))

    for rows, x, y in pooled(session.images, session.device, range(done, span.stop)):
        verdicts = Verdicts(*(column[rows].to(x.device) for column in clean))
        part = Part(rows, x, y, verdicts, partial(report, done, len(rows)))
        with session.seeded(done):
            found = session.batch.fit(partial(work, part))
        columns = {
            name: torch.cat([columns[name], values.cpu()]) if columns else values.cpu()
            for name, values in found.items()
        }
        done += len(rows)
        if saver and saver.due():
            saver.save({"done": done, "columns": columns})
        part.progress(1.0)
    return columns
