"""A closer look at a network than each epoch's check: is it useless, or only seemingly robust?"""

from copy import deepcopy
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import in_turns
from robustbench_nas.defenses.protocol import TwoPartLoss, is_adversarial
from robustbench_nas.models.borrowing import kept_as_it_is
from robustbench_nas.training.trainer import Trainer
from robustbench_nas.training.validation.amounts import CLASSIFIED, PGD_STEPS, SHORT_CASCADE, reviewed_images
from robustbench_nas.training.validation.held_out import Answers, HeldOutCheck

ALARMING_GAP = 0.2
"""Two held-out accuracies that should be alike are taken to disagree if they differ by more than this."""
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
        self._clean = trainer.check_on(images.subset(order[:CLASSIFIED]), balanced=True)
        counts = {
            min(count, len(order)) for count in reviewed_images(trainer.epochs * trainer.batches.images)
        }
        self._attacked = [trainer.check_on(images.subset(order[:n]), balanced=True) for n in sorted(counts)]

    def review(self, model: nn.Module, *, thorough: bool) -> Review:
        answers = self._clean.answers(model)
        if answers.is_at_chance or not is_adversarial(self._trainer.defense):
            return Review(answers, None)
        for check in self._attacked:
            found = self._robustness(model, check, thorough)
            if (
                max(found.own, found.quick) - found.strong <= ALARMING_GAP
                and found.strong >= answers.chance / 2
            ):
                break  # Only a sign of failure needs more images to confirm it.
        return Review(answers, found)

    def _robustness(self, model: nn.Module, check: HeldOutCheck, thorough: bool) -> Robustness:
        strong = quick = check.accuracy(model, pgd_steps=PGD_STEPS)
        if thorough and quick > _LITTLE_LEFT:
            finely = check.accuracy(model, pgd_steps=PGD_STEPS, small_steps=True)
            strong = min(finely, check.accuracy_under(model, SHORT_CASCADE))
        defense, own = self._trainer.defense, quick
        if isinstance(defense, TwoPartLoss):  # A user's attack may keep a state that cannot be put back.
            own = check.accuracy_under(model, partial(_own_examples, defense))
        return Robustness(own, quick, strong)


def _own_examples(defense: TwoPartLoss, model: nn.Module, *batch: object) -> torch.Tensor:
    with kept_as_it_is(model):  # A copy attacks, since a learned attack trains as it runs.
        return deepcopy(defense).make_examples(model.train(), *batch)  # type: ignore[arg-type]
