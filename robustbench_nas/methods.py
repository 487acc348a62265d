"""What a defense of your own is made from. The names in `__all__` are public."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import get_args

from torch import Tensor, nn

from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.checking import checked_range
from robustbench_nas.defenses import trades
from robustbench_nas.defenses.method import Method
from robustbench_nas.defenses.protocol import AttackMode, attacked_in
from robustbench_nas.defenses.trades import divergence
from robustbench_nas.runtime.precision import with_gradients

__all__ = ["Method", "cross_entropy", "divergence", "pgd_examples", "trades_examples", "trades_loss"]


def pgd_examples(
    model: nn.Module,
    x: Tensor,
    y: Tensor,
    threat: ThreatModel,
    generator: ImageGenerator,
    *,
    steps: int = 7,
    step: float | None = None,
    start: Tensor | None = None,
    mode: AttackMode = "batch",
) -> Tensor:
    """The images of PGD on the cross-entropy, from the images `start` or else from random ones.

    By default the steps together cross the ball. The model is attacked in the `mode` "eval", "train", or
    "batch", which is train mode that leaves batch norm's running statistics alone.
    Each layer gets its mode back. Pixels must be in [0, 1].
    """
    with _attacking(model, x, mode):
        x, y = x.clone(), y.clone()
        start = threat.sample(x, generator) if start is None else threat.project(start, x)
        size = step or threat.default_step(steps)
        return ascend(lambda x_adv: cross_entropy(model(x_adv), y), x, start, threat, steps=steps, step=size)


def trades_examples(
    model: nn.Module,
    x: Tensor,
    threat: ThreatModel,
    generator: ImageGenerator,
    *,
    steps: int = 10,
    step: float | None = None,
    mode: AttackMode = "batch",
) -> Tensor:
    """The images of the attack of TRADES, which raises the divergence from the clean prediction."""
    with _attacking(model, x, mode):
        x = x.clone()
        return trades.TRADES(steps=steps, step=step, mode=mode).make_examples(model, x, x, threat, generator)


def trades_loss(model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, beta: float = 6.0) -> Tensor:
    """The batch's mean of the clean cross-entropy plus `beta` times the divergence."""
    return trades.trades_loss(model, x, x_adv, y, beta)


@contextmanager
def _attacking(model: nn.Module, x: Tensor, mode: AttackMode) -> Iterator[None]:
    if mode not in get_args(AttackMode):
        raise InputError(f"Unknown mode {mode!r}. {suggest(str(mode), get_args(AttackMode))}")
    checked_range(x.detach())
    with with_gradients(), attacked_in(mode, model):
        yield
