"""How many passes of a random model the cascade averages: more where an image's gradient is noisier."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from robustbench_nas.attacks.ascent import loss_and_gradient
from robustbench_nas.attacks.losses import log_odds
from robustbench_nas.attacks.protocol import Pool

_MEASURED_PASSES = 4
_NOISE_LEFT = 0.1  # The variance of an averaged gradient, as a fraction of the true gradient's square.
_FEWEST, _MOST = 2, 32
_ROUGH_SAVING = 4

Stepping = Callable[[], AbstractContextManager[None]]


class Averaging:
    """It changes nothing unless the model is random, and the user has left the number of passes open."""

    def __init__(self, pool: Pool) -> None:
        self._model = cast(Any, pool.model)
        self._passes = None
        if getattr(self._model, "may_choose_passes", False):
            batches = zip(pool.x.split(pool.batch_size), pool.y.split(pool.batch_size), strict=True)
            with self._model.averaging(1):
                wanted = torch.cat([self._noise_over_signal(x, y) for x, y in batches]) / _NOISE_LEFT
            self._passes = 2 ** wanted.clamp(_FEWEST, _MOST).log2().round()

    def groups(self, rows: Tensor, is_rough: bool) -> list[tuple[Tensor | slice, Stepping]]:
        """Parts of `rows`, each with a context in which the model averages that part's number of passes."""
        if self._passes is None:
            return [(slice(None), nullcontext)]
        passes = (self._passes[rows] / (_ROUGH_SAVING if is_rough else 1)).ceil()
        counts = passes.unique().tolist()
        return [(passes == count, partial(self._model.averaging, round(count))) for count in counts]

    def _noise_over_signal(self, x: Tensor, y: Tensor) -> Tensor:
        gradients = [
            loss_and_gradient(lambda point: log_odds(self._model(point), y), x)[1]
            .nan_to_num(0, 0, 0)
            .flatten(1)
            for _ in range(_MEASURED_PASSES)
        ]
        variance, mean = torch.var_mean(torch.stack(gradients), 0)
        noise = variance.sum(1)
        return noise / (mean.square().sum(1) - noise / _MEASURED_PASSES).clamp_min(1e-30)
