"""Accuracy on held-out training images. Search and checkpoint selection never see the test set."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy, deepcopy
from itertools import islice
from typing import Self

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.losses import cross_entropy, log_odds
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import DivergedError
from robustbench_nas.core.results import Measures
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.adversarial import pgd_examples
from robustbench_nas.runtime.devices import autotuned
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.training.batches import even_batches, on_device, pixel_batches

SMALL_STEPS = 40
_SMALL_STEP = 1 / 30  # This is a share of eps. On MNIST it gives the usual 40 steps of 0.01.


class HeldOutCheck:
    def __init__(
        self, images: Images, threat: ThreatModel, *, batch_size: int, seed: int, device: torch.device
    ) -> None:
        self.images, self.threat, self.device = images.to(device), threat, device
        self.seed = derive_seed(seed, "held-out check")
        # The order is shuffled, because the search network normalises by each batch's own statistics.
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(self.seed))
        self._rows = even_batches(order, batch_size)
        self._ids = on_device(self._rows, device)
        self._labels = on_device([images.labels[rows] for rows in self._rows], device)

    def shortened(self, images: int) -> Self:
        """The same check, on as many of its first batches as it takes to have that many images."""
        short, batches = copy(self), math.ceil(images / len(self._rows[0]))
        short._rows, short._ids, short._labels = (
            parts[:batches] for parts in (self._rows, self._ids, self._labels)
        )
        return short

    def accuracy(self, model: nn.Module, *, pgd_steps: int = 0, small_steps: bool = False) -> float:
        """With `small_steps`, an image must also withstand a second attack, of many small steps.

        A network that was trained on a few large steps can learn to beat those alone, and so fool a check
        that takes large steps too.
        """
        verdicts = []
        with self._checking(model):
            for x, y, generator in self._batches():
                x_adv = pgd_examples(model, x, y, self.threat, generator, steps=pgd_steps) if pgd_steps else x
                correct = _correct(model, x_adv, y)
                if small_steps:
                    correct &= self._withstands_small_steps(model, x, y, generator)
                verdicts.append(correct)
        return torch.cat(verdicts).sum().item() / sum(map(len, verdicts))

    def measures(self, model: nn.Module, *, pgd_steps: int) -> Measures:
        figures = []
        with self._checking(model):
            for x, y, generator in self._batches():
                x_adv = pgd_examples(model, x, y, self.threat, generator, steps=pgd_steps)
                with torch.no_grad():
                    logits = model(x_adv)
                verdicts = _correct(model, x, y).float(), (logits.argmax(1) == y).float()
                figures.append(torch.stack([*verdicts, cross_entropy(logits, y)]))
        clean, robust, loss = torch.cat(figures, 1).cpu().double().mean(1).tolist()
        if not math.isfinite(loss):
            raise DivergedError(f"The loss on held-out images is {loss}. Try a lower lr.")
        return Measures(clean=clean, robust=robust, loss=loss)

    def accuracy_by_mode(self, model: nn.Module, *, pgd_steps: int) -> tuple[float, float]:
        """Accuracy in eval mode, then in train mode, on two batches of examples made in eval mode."""
        # A copy runs in train mode, which would otherwise move the batch norm statistics.
        in_training, verdicts = deepcopy(model).train(), []
        with self._checking(model):
            for x, y, generator in islice(self._batches(), 2):
                x_adv = pgd_examples(model, x, y, self.threat, generator, steps=pgd_steps)
                verdicts.append(torch.stack([_correct(model, x_adv, y), _correct(in_training, x_adv, y)]))
        in_eval_mode, in_train_mode = torch.cat(verdicts, 1).float().mean(1).tolist()
        return in_eval_mode, in_train_mode

    def near_chance(self, accuracy: float) -> bool:
        """Whether `accuracy` has come under a tenth of the way from naming the commonest class to perfect."""
        chance = int(self.images.labels.bincount().max()) / len(self.images)
        return accuracy < chance + 0.1 * (1 - chance)

    @contextmanager
    def _checking(self, model: nn.Module) -> Iterator[None]:
        model.eval()
        with seeded_globals(self.seed, self.device), autotuned(self.device):
            yield

    def _batches(self) -> Iterator[tuple[Tensor, Tensor, ImageGenerator]]:
        generators = (ImageGenerator(self.seed, ids) for ids in self._ids)
        return zip(pixel_batches(self.images, self._rows, self.device), self._labels, generators, strict=True)

    def _withstands_small_steps(
        self, model: nn.Module, x: Tensor, y: Tensor, generator: ImageGenerator
    ) -> Tensor:
        """Whether each image is classified correctly at every point of the attack's path."""
        verdicts = []

        def loss(x_adv: Tensor) -> Tensor:
            logits = model(x_adv)
            verdicts.append(logits.argmax(1) == y)
            return log_odds(logits, y)

        start, step = self.threat.sample(x, generator), _SMALL_STEP * self.threat.eps
        last = ascend(loss, x, start, self.threat, steps=SMALL_STEPS, step=step)
        return torch.stack([*verdicts, _correct(model, last, y)]).all(0)


@torch.no_grad()
def _correct(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return model(x).argmax(1) == y
