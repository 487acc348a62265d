"""A closer look at a network than each epoch's check: is it useless, or only seemingly robust?"""

from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from robustbench_nas.attacks.cascade.attack import Cascade
from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import in_turns
from robustbench_nas.defenses.protocol import TwoPartLoss, is_adversarial
from robustbench_nas.models.borrowing import kept_as_it_is
from robustbench_nas.training.trainer import Trainer
from robustbench_nas.training.validation.held_out import Answers

_CLASSIFIED, _ATTACKED, _FEWEST_ATTACKED = 512, 128, 16
_TRAINED_FOR_EACH_ATTACKED = 100
PGD_STEPS, _EFFORT = 10, 0.3
_LITTLE_LEFT = 0.15  # Below this accuracy, a stronger attack could show no large gap.


class Robustness(NamedTuple):
    """Accuracies, as means over the classes."""

    own: float
    """Under the defense's own attack, or else as `quick`."""
    quick: float
    """Under PGD."""
    strong: float
    """The lower of those under many small steps and under a short cascade."""


class Review(NamedTuple):
    answers: Answers
    robustness: Robustness | None
    """There is none for a defense that is not adversarial, or a network that is at chance."""


class Reviewer:
    def __init__(self, trainer: Trainer, images: Images) -> None:
        self._trainer = trainer
        order = in_turns(images.labels)
        # The attacks' cost stays in proportion to a short training's.
        attacked = max(
            _FEWEST_ATTACKED, trainer.epochs * trainer.batches.images // _TRAINED_FOR_EACH_ATTACKED
        )
        self._clean = trainer.check_on(images.subset(order[:_CLASSIFIED]), balanced=True)
        self._attacked = trainer.check_on(images.subset(order[: min(attacked, _ATTACKED)]), balanced=True)

    def review(self, model: nn.Module, *, thorough: bool) -> Review:
        answers = self._clean.answers(model)
        if answers.is_at_chance or not is_adversarial(self._trainer.defense):
            return Review(answers, None)
        check, steps = self._attacked, PGD_STEPS
        strong = quick = check.accuracy(model, pgd_steps=steps)
        if thorough and quick > _LITTLE_LEFT:
            finely = check.accuracy(model, pgd_steps=steps, small_steps=True)
            strong = min(finely, check.accuracy_under(model, Cascade(effort=_EFFORT)))
        defense, own = self._trainer.defense, quick
        if isinstance(defense, TwoPartLoss):  # A user's attack may keep a state that cannot be put back.
            own = check.accuracy_under(model, partial(_own_examples, defense))
        return Review(answers, Robustness(own, quick, strong))


def _own_examples(defense: TwoPartLoss, model: nn.Module, *batch: object) -> torch.Tensor:
    with kept_as_it_is(model):  # A copy attacks, since a learned attack trains as it runs.
        return deepcopy(defense).make_examples(model.train(), *batch)  # type: ignore[arg-type]
