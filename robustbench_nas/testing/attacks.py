"""The contract of an attack."""

from functools import partial

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.protocol import Attack
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.evaluation.evaluator import setting_warnings
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.testing.faults import Cases, Factory, generator_for, require, small_problem, weights_of

_THREATS = (ThreatModel.parse(0.3), ThreatModel.parse(3, "l2"))


def cases(factory: Factory) -> Cases:
    for images, classes in ((8, 10), (1, 2)):
        for threat in _THREATS:
            case = f"a batch of {images}, {classes} classes and {threat}"
            yield case, partial(_proposes, factory, threat, images, classes)
    yield "either norm", lambda: require(any(_serves(factory(), threat) for threat in _THREATS), "it refuses")


def _serves(attack: Attack, threat: ThreatModel) -> bool:
    try:
        setting_warnings(attack, threat)
    except InputError:
        return False
    return True


def _proposes(factory: Factory, threat: ThreatModel, images: int, classes: int) -> None:
    attack = factory()
    if not _serves(attack, threat):
        return
    model, x, y = small_problem(images, classes)
    before = weights_of(model.eval().requires_grad_(False))
    x_adv = _attacked(attack, model, x, y, threat)
    require(isinstance(x_adv, Tensor) and x_adv.shape == x.shape, "it must return images of the shape of x")
    require(x_adv.isfinite().all(), "its images are not finite")
    require(threat.allows(x_adv, x).all(), "its images leave the ball or [0, 1]; end with threat.project")
    require(torch.equal(weights_of(model), before), "it changes the model's weights")
    require(
        torch.equal(_attacked(attack, model, x, y, threat), x_adv),
        "a second call gives other images; draw from the generator, and keep no state",
    )
    require(not torch.equal(x_adv, x), "it returns the clean images of a model that is not robust")


def _attacked(attack: Attack, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel) -> Tensor:
    with seeded_globals(1, x.device):
        return attack(model, x.clone(), y.clone(), threat, generator_for(x))
