"""A model's smoothed classifier, as attacks see it and as its noisy copies vote."""

import hashlib
import math
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from robustbench_nas.core.smoothing import VOTING_LOOKS, Smoothing
from robustbench_nas.core.values import derive_seed
from robustbench_nas.evaluation.model_under_test import ModelUnderTest, Verdicts

_AVERAGED_PASSES = 16
_VALUES_A_DRAW = 2**24


class Smoothed(ModelUnderTest):
    """Attacks get a random model. `model` and `traits` stay those of the model without noise."""

    def __init__(self, base: ModelUnderTest, smoothing: Smoothing, seed: int) -> None:
        super().__init__(base.model, base.traits)
        self.smoothing, self._seed = smoothing, seed
        self.is_random, self.may_choose_passes = True, not base.traits.averaged_passes
        self.passes = base.traits.averaged_passes or _AVERAGED_PASSES

    def mean_of_passes(self, x: Tensor) -> Tensor:
        """Returns the logarithm of the mean probabilities, which follow the votes (Salman et al. 2019)."""
        noisy = (x + self.smoothing.sigma * torch.randn_like(x) for _ in range(self.passes))
        passes = torch.stack([self.one_pass(copy).log_softmax(1) for copy in noisy])
        return passes.logsumexp(0) - math.log(self.passes)

    def verdicts(self, x: Tensor, y: Tensor, batch_size: int, *, attacked: bool = False) -> Verdicts:
        """A tie is luck either way: it makes no clean image correct, and breaks no attacked one."""
        found = []
        for image, label in zip(x, y.tolist(), strict=True):
            leads, votes = self.smoothing.verdict(self.tallies(image, VOTING_LOOKS, batch_size), label)
            correct, wrong = attacked if leads is None else leads, votes[:-1].copy()
            wrong[label] = -1
            found.append(
                (correct, bool(votes[-1]), label if correct else int(wrong.argmax()), float(correct))
            )
        return Verdicts(*(torch.tensor(column, device=x.device) for column in zip(*found, strict=True)))

    @torch.no_grad()
    def tallies(self, image: Tensor, looks: Sequence[int], batch_size: int) -> Iterator[np.ndarray]:
        """Yields the votes for each class so far, at each look. A last entry counts the copies that gave NaN.

        The noise depends on the seed and the image alone, and not on its batch or its place.
        """
        pixels = hashlib.sha256(image.cpu().numpy().tobytes()).hexdigest()
        generator = torch.Generator(image.device).manual_seed(derive_seed(self._seed, "noise", pixels))
        copies, answers = 0, []
        for look in looks:
            while size := min(look - copies, max(1, _VALUES_A_DRAW // image.numel())):
                noisy = image.new_empty(size, *image.shape).normal_(
                    0, self.smoothing.sigma, generator=generator
                )
                logits = torch.cat([self.one_pass(batch) for batch in noisy.add_(image).split(batch_size)])
                answers.append(logits.argmax(1).masked_fill(logits.isnan().any(1), logits.shape[1]))
                copies += size
            yield np.bincount(torch.cat(answers).cpu().numpy(), minlength=logits.shape[1] + 1)
