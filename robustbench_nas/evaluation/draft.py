"""A model in bf16, which attacks follow where it is faster. Its answers are never verdicts."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import loss_and_gradient
from robustbench_nas.attacks.best_iterate import harm
from robustbench_nas.attacks.losses import log_odds
from robustbench_nas.attacks.protocol import Pool
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.models.classifier import is_models_own

_LEAST_GAIN = 0.9  # A step along the draft's gradient must gain this fraction of what the model's own does.
_LARGEST_ERROR = 0.1  # Its loss may be off by this fraction of that gain.
_CLOSE = 8  # An image is close if its margin is within this many of the draft's usual errors.


class Draft(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16):
            return self.model(x).float()


def checked_draft(model: nn.Module, x: Tensor, threat: ThreatModel) -> Draft | None:
    """Returns a draft of `model`, if at the images `x` it errs little beside what an attack gains."""
    with torch.no_grad():
        y = model(x).argmax(1)
    draft = Draft(model)
    loss, gradient = loss_and_gradient(lambda point: log_odds(model(point), y), x)
    try:
        rough_loss, rough_gradient = loss_and_gradient(lambda point: log_odds(draft(point), y), x)
    except Exception as error:
        if not is_models_own(error):
            raise
        return None
    gain, rough_gain = (
        threat.eps * (gradient * threat.steepest(followed)).flatten(1).sum(1)
        for followed in (gradient, rough_gradient)
    )
    agrees = (rough_gain > _LEAST_GAIN * gain) & ((rough_loss - loss).abs() < _LARGEST_ERROR * gain)
    return draft if agrees.all() else None


def drafted(propose: Callable[[Pool], Tensor], pool: Pool, draft: nn.Module) -> Tensor:
    """Runs an attack on `draft`, and again on the model for the images that it left close to breaking."""

    @torch.no_grad()
    def margins(model: nn.Module, x_adv: Tensor) -> Tensor:
        return harm(torch.cat([model(part) for part in x_adv.split(pool.batch_size)]), pool.y)

    x_adv = propose(replace(pool, model=draft, x=pool.x.clone()))
    found, believed = margins(pool.model, x_adv), margins(draft, x_adv)
    error = (found - believed).double().square().mean().sqrt()
    rows = ((found <= 0) & ((believed > 0) | (found > -_CLOSE * error))).nonzero()[:, 0]
    if len(rows):
        generator = pool.generator.fork(rows=rows)
        x_adv[rows] = propose(
            Pool(pool.model, pool.x[rows], pool.y[rows], pool.threat, generator, pool.batch_size)
        )
    return x_adv
