"""The contract of a defense."""

import io
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.method import introduce
from robustbench_nas.models.io.restoring import check_restores
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.testing.faults import (
    Cases,
    Factory,
    FaultError,
    generator_for,
    require,
    small_problem,
    weights_of,
)
from robustbench_nas.training.step.defense_state import defense_state_dict, load_defense_state

_IMAGES, _CLASSES = 6, 3


def cases(factory: Factory) -> Cases:
    for eps, norm in ((0.1, "linf"), (0.5, "l2"), (0, "linf")):
        threat = ThreatModel.parse(eps, norm)
        yield str(threat), partial(_gives_a_loss, factory, threat)
    yield "an interrupted training", partial(_resumes, factory, ThreatModel.parse(0.1))
    yield "a saved model", partial(_restores, factory)


def _introduced(factory: Factory) -> Any:
    x = small_problem(_IMAGES, _CLASSES)[1]
    introduce(defense := factory(), _IMAGES, _CLASSES, x.shape[1:])
    return defense


def _problem(factory: Factory) -> tuple[nn.Module, Tensor, Tensor]:
    """As in training, the wrapper comes from an instance of its own."""
    (model, x, y), defense = small_problem(_IMAGES, _CLASSES), factory()
    model = defense.wrap(model) if hasattr(defense, "wrap") else model
    require(isinstance(model, nn.Module), "wrap(model) did not give a torch.nn.Module")
    return model.train(), x, y


def _gives_a_loss(factory: Factory, threat: ThreatModel) -> None:
    defense = _introduced(factory)
    model, x, y = _problem(factory)
    before, given = weights_of(model), x.clone()
    loss = defense(model, given, y, threat, generator_for(x))
    require(isinstance(loss, Tensor) and loss.dim() == 0, "it must return one loss; take the batch's mean")
    require(loss.isfinite(), "its loss is not finite")
    require(all(layer.training for layer in model.modules()), "it leaves the model in eval mode")
    require(torch.equal(given, x), "it writes to the images")
    require(
        torch.equal(weights_of(model), before), "it changes the model's weights, which is the trainer's job"
    )
    require(loss.requires_grad, "its loss has no gradient")
    model.zero_grad()
    loss.backward()
    gradients = [weight.grad for weight in model.parameters()]
    require(all(found is not None for found in gradients), "its loss gives some weights no gradient")
    require(all(found is None or found.isfinite().all() for found in gradients), "its gradient is not finite")


def _restores(factory: Factory) -> None:
    (model, x, _), (restored, _, _) = _problem(factory), _problem(factory)
    restored.load_state_dict(model.state_dict())
    try:
        check_restores(model, restored, x)
    except PluginError:
        raise FaultError("its wrapper computes something else; keep every tensor in its state_dict") from None


def _resumes(factory: Factory, threat: ThreatModel) -> None:
    defense, resumed = _introduced(factory), _introduced(factory)
    model, x, y = _problem(factory)

    def next_losses(which: Factory) -> list[float]:
        with seeded_globals(1, x.device):
            return [which(model, x.clone(), y, threat, generator_for(x)).sum().item() for _ in range(2)]

    next_losses(defense)
    torch.save(defense_state_dict(defense), file := io.BytesIO())
    load_defense_state(resumed, torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    require(
        next_losses(resumed) == next_losses(defense),
        "it goes on differently; make it an nn.Module that keeps all its state in its state_dict",
    )
