"""What attacks get in place of a model that hides its gradients."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.evaluation.bpda.ballot import Ballot, Selections
from robustbench_nas.evaluation.bpda.front import Bridge, Bridged
from robustbench_nas.evaluation.bpda.gaps import Reconnected, as_if, pass_through_steps
from robustbench_nas.evaluation.bpda.selections import Softened
from robustbench_nas.evaluation.bpda.sites import Site
from robustbench_nas.evaluation.bpda.squashing import unsquashed
from robustbench_nas.evaluation.bpda.tail import Scores, agreeing
from robustbench_nas.models.classifier import batch_size_for
from robustbench_nas.runtime.batches import filled

_INSIDE = 1e-6  # This far from 0 and 1, a pixel is inside any clamp to the pixel range, rounding included.


@dataclass(frozen=True)
class Surrogates:
    """What a stand-in does differently from its model. By default that is nothing."""

    logits: Site | None = None
    squash: str = ""
    ballot: Ballot | None = None
    selections: bool = False
    bridges: Mapping[Site, Bridge] = field(default_factory=dict)
    reconnect: bool = False
    steps: bool = False
    bounds: bool = False

    @property
    def has_own_logits(self) -> bool:
        return bool(self.logits or self.squash or self.ballot)

    def __bool__(self) -> bool:
        return bool(self._described())

    def warning(self) -> ResultWarning:
        return seen_through(f"a stand-in that {', and '.join(self._described())}")

    def _described(self) -> list[str]:
        descriptions = {
            "takes the logits from before the last steps, such as a softmax or a vote": self.has_own_logits,
            "passes gradients through comparisons and top-k": self.selections,
            "passes gradients straight across its preprocessing, such as a clamp or rounding": self.bridges,
            "keeps the gradients that it drops, as detach, no_grad, integers and NumPy do": self.reconnect,
            "passes gradients through rounding and signs": self.steps,
            "gives pixels at 0 and 1 the gradient that a clamp takes from them": self.bounds,
        }
        return [text for text, used in descriptions.items() if used]


def seen_through(stand_in: str) -> ResultWarning:
    return Code.SEEN_THROUGH(
        f"The attack followed {stand_in}. The model itself gave every verdict. To attack it as it "
        "is, give see_through=False (--no-see-through).",
    )


class StandIn(nn.Module):
    """Runs `model`, and picks the class that `model` picks."""

    def __init__(self, model: nn.Module, surrogates: Surrogates) -> None:
        super().__init__()
        self.model, self.surrogates = model, surrogates

    def forward(self, x: Tensor) -> Tensor:
        parts = x.split(batch_size_for(self.model, len(x)))
        logits = [self.whole_batch(self._filled(part))[: len(part)] for part in parts]
        return logits[0] if len(logits) == 1 else torch.cat(logits)

    def _filled(self, x: Tensor) -> Tensor:
        x, ballot = batch_for(self.model, x), self.surrogates.ballot
        # A batch of as many images as there are voters could be taken for them.
        is_doubtful = ballot and len(x) in ballot.voters and batch_size_for(self.model, len(x) + 1) > len(x)
        return self._filled(filled(x, len(x) + 1)) if is_doubtful else x

    def whole_batch(self, x: Tensor) -> Tensor:
        surrogates, differentiating = self.surrogates, x.requires_grad and torch.is_grad_enabled()
        if surrogates.bounds and differentiating:
            x = as_if(x.clamp(_INSIDE, 1 - _INSIDE), x)
        with ExitStack() as stack:
            # The mode that is entered last sees a call first.
            scores = stack.enter_context(Scores(len(x), surrogates.logits)) if surrogates.logits else None
            votes = (
                stack.enter_context(Selections(len(x), len(ballot.class_of)))
                if (ballot := surrogates.ballot)
                else None
            )
            if surrogates.selections and differentiating:
                stack.enter_context(Softened())
            if surrogates.reconnect and differentiating:
                stack.enter_context(Reconnected())
            if surrogates.bridges and differentiating:
                stack.enter_context(Bridged(x, surrogates.bridges))
            logits = self.model(x)
        if scores and surrogates.logits in scores.found:
            logits = agreeing(scores.found[surrogates.logits], logits)
        if ballot and votes and votes.found:
            logits = agreeing(ballot.logits(votes.found), logits)
        if surrogates.squash:
            logits = unsquashed(logits, surrogates.squash)
        if surrogates.steps and differentiating:
            pass_through_steps(logits)
        return logits


def batch_for(model: nn.Module, x: Tensor) -> Tensor:
    """Returns `x` at a size that `model` takes in one call, and at which the batch shows in shapes."""
    size = batch_size_for(model, max(2, len(x)))
    return x if len(x) == size else filled(x, size)


class UsersStandIn(nn.Module):
    """The answers of `model` with the gradients of `stand_in`."""

    def __init__(self, model: nn.Module, stand_in: nn.Module) -> None:
        super().__init__()
        self.model, self.stand_in = model, stand_in

    def forward(self, x: Tensor) -> Tensor:
        with torch.no_grad():
            output = self.model(x)
        logits = self.stand_in(x)
        if output.shape != logits.shape:
            return agreeing(logits, output)
        # Hard labels say nothing of how close an image is to breaking, so there the stand-in's logits stay.
        is_hard = (output == output.amin(1, keepdim=True)).sum(1, keepdim=True) == output.shape[1] - 1
        return as_if(torch.where(is_hard, agreeing(logits.detach(), output), output), logits)
