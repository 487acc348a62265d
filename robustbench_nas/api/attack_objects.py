"""Attacks as objects that a user calls in a loop of their own."""

from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.protocol import Pool
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.request import Request
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.checking import checked_images
from robustbench_nas.data.images import TensorImages
from robustbench_nas.evaluation.attacker_files import outside_a_grid
from robustbench_nas.evaluation.batching import BatchSize
from robustbench_nas.evaluation.evaluator import setting_warnings
from robustbench_nas.evaluation.model_under_test import ModelUnderTest, Traits
from robustbench_nas.evaluation.session import Session
from robustbench_nas.evaluation.trial import Trial
from robustbench_nas.models.borrowing import borrowed
from robustbench_nas.models.classifier import Classifier
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.objects import label, named
from robustbench_nas.runtime.precision import with_gradients


def create_attack(
    attack: Any = "cascade", *, eps: float | str, norm: Any = "linf", seed: int = 0
) -> "AttackObject":
    """Make any attack into an object that takes `(model, x, y)` and returns the attacked images.

    It attacks the model in eval mode, and leaves its weights, gradients, statistics and modes as they were.
    It also works under `torch.no_grad` and `torch.inference_mode`. Pixels must be in [0, 1]. Each call draws
    new random numbers, and `seed` fixes the whole sequence. It follows the model's own gradients and gives no
    warnings, so take the results that you publish from `rb.evaluate`.

    >>> attack = rb.create_attack("pgd:steps=10", eps=8 / 255)
    >>> x_adv = attack(model, images, labels)
    >>> bool((x_adv - images).abs().max() < 8.01 / 255)
    True
    """
    request = Request(threats=[ThreatModel.parse(eps, named("threats", norm))], seed=seed)
    name = named("attacks", attack)
    plugin = create("attacks", outside_a_grid(resolve("attacks", name), None))
    setting_warnings(plugin, request.threats[0], name)
    return AttackObject(Trial(label(name), plugin), request.threats[0], int(seed))


class AttackObject:
    def __init__(self, trial: Trial, threat: ThreatModel, seed: int) -> None:
        self._trial, self.threat, self._seed, self._calls = trial, threat, seed, 0

    def __repr__(self) -> str:
        return f"<attack {self._trial.name}, {self.threat}>"

    def __call__(self, model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        if not (isinstance(model, nn.Module) and isinstance(x, Tensor) and x.is_floating_point()):
            raise InputError(
                "Call an attack as attack(model, x, y), with a torch module and a tensor of floats."
            )
        self._calls += 1
        with with_gradients(), borrowed(model, x.device, float32=False):
            images = checked_images(x, y)
            session = self._session(model, images, x.dtype)
            with session.seeded():
                x_adv = self._attacked(session)
                if session.drops_its_copy(x_adv):
                    x_adv = self._attacked(session)
        return x_adv.to(x.dtype)

    def _session(self, model: nn.Module, images: TensorImages, dtype: torch.dtype) -> Session:
        """Unlike an evaluation's, it has not examined the model, which would slow each step of a training."""
        classifier = Classifier(model, int(images.labels.max()) + 1, dtype, False, None)
        device, seed = images.pixels.device, derive_seed(self._seed, "call", self._calls)
        batch = BatchSize(len(images), images.pixels.shape[1:], device)
        return Session(
            model, ModelUnderTest(classifier, Traits()), images, self.threat, seed, device, batch, False, None
        )

    def _attacked(self, session: Session) -> Tensor:
        attack, rows = self._trial.attack, torch.arange(len(session.images), device=session.device)
        x, y = session.images.batch(rows, session.device), session.images.labels.to(session.device)
        target, generator = session.target_for(attack)[0], ImageGenerator(session.seed, rows)
        target.is_hurried = True
        return self._trial.run(
            Pool(target, x, y, self.threat, generator, len(x), draft=session.draft_for(attack))
        ).x_adv
