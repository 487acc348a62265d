"""What a defense of your own is made from. The names in `__all__` are public."""

from torch import Tensor, nn

from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.losses import cross_entropy
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses import trades
from robustbench_nas.defenses.method import Method
from robustbench_nas.defenses.protocol import AttackMode, attacked_in
from robustbench_nas.defenses.trades import divergence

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
    "batch", which is train mode that leaves batch norm's running statistics alone. It ends in train mode.
    """
    start = threat.sample(x, generator) if start is None else threat.project(start, x)
    with attacked_in(mode, model):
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
    return trades.TRADES(steps=steps, step=step, mode=mode).make_examples(model, x, x, threat, generator)


def trades_loss(model: nn.Module, x: Tensor, x_adv: Tensor, y: Tensor, beta: float = 6.0) -> Tensor:
    """The batch's mean of the clean cross-entropy plus `beta` times the divergence."""
    return trades.trades_loss(model, x, x_adv, y, beta)
