"""The attacker that a defense trained, as an attack on any model."""

from pathlib import Path
from typing import ClassVar

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.best_iterate import BestIterate
from robustbench_nas.attacks.gradient import reach_warnings
from robustbench_nas.attacks.learned.attacker import LearnedAttacker, attacker_of
from robustbench_nas.attacks.losses import log_odds
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.results import AttackFamily, ResultWarning
from robustbench_nas.core.threat import NORMS, ThreatModel
from robustbench_nas.core.values import Count, Positive
from robustbench_nas.models.io.files import read_attacker, read_header
from robustbench_nas.plugins.components import create

_WHO_TRAINS_ONE = "rnn-adv, rnn-trades and l2lda train one"
NO_FILE = "Say which model file holds the attacker: learned:file=model.safetensors."


class LearnedAttack:
    """`file` is the model file with the attacker. A grid fills it in, from a training with `defense`."""

    threats = NORMS
    family: ClassVar[AttackFamily] = "other"

    def __init__(
        self,
        *,
        steps: Count = 10,
        step: Positive | None = None,
        file: str | None = None,
        defense: str | None = None,
    ) -> None:
        self.steps, self.step, self.passes = steps, step, steps + 1
        self._attacker = _saved_attacker(user_path(file)) if file else None

    def warnings_about(self, threat: ThreatModel) -> list[ResultWarning]:
        return reach_warnings(self.steps, self.step, threat)

    @torch.no_grad()
    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        if self._attacker is None:
            raise InputError(NO_FILE)
        attacker, best = self._attacker.to(x.device), BestIterate(x)
        loss, state = best.watch(model, y, log_odds), attacker.first_state(x, y, generator)
        step = self.step or threat.default_step(self.steps)
        for _ in attacker.path(loss, x, x, state, threat, steps=self.steps, step=step):
            pass  # `best` sees each iterate.
        return best.points


def new_attacker(defense: Component) -> LearnedAttacker:
    with torch.random.fork_rng(devices=[]):
        attacker = attacker_of(create("defenses", defense))
    if attacker is None:
        raise InputError(
            f"The attack 'learned' needs an attacker, and the defense {defense.name!r} has none: "
            f"{_WHO_TRAINS_ONE}. Name one, as in learned:defense=rnn-adv."
        )
    return attacker


def _saved_attacker(file: Path) -> LearnedAttacker:
    header = read_header(file)
    if not (header and header.defense and (weights := read_attacker(file))):
        raise InputError(f"{file} holds no attacker: {_WHO_TRAINS_ONE}.")
    attacker = new_attacker(header.defense)
    attacker.load_state_dict(weights)
    return attacker
