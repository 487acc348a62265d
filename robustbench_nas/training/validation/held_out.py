"""Accuracy on held-out training images. Search and checkpoint selection never see the test set."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import NamedTuple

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
from robustbench_nas.data.splits import class_sizes
from robustbench_nas.defenses.adversarial import pgd_examples
from robustbench_nas.models.borrowing import kept_as_it_is
from robustbench_nas.runtime.devices import autotuned
from robustbench_nas.runtime.process_group import ProcessGroup
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.training.loop.batches import even_batches, on_device, pixel_batches
from robustbench_nas.training.validation.amounts import SMALL_STEPS

_SMALL_STEP = 1 / 30  # This is a fraction of eps. On MNIST it gives the usual 40 steps of 0.01.

_NEARLY_ALL = 0.95
Measure = Callable[[Tensor, Tensor, ImageGenerator], Sequence[Tensor]]
"""From images and labels, it gives some results for each image."""


class Answers(NamedTuple):
    """What a network says of clean images."""

    accuracy: float
    class_mean: float
    """The mean of the classes' accuracies, which no class can win by its size."""
    chance: float
    """The `class_mean` of any guessing."""
    is_constant: bool

    @property
    def is_at_chance(self) -> bool:
        return (
            self.class_mean < min(2 * self.chance, self.chance + 0.1 * (1 - self.chance)) and self.chance < 1
        )


class HeldOutCheck:
    def __init__(
        self,
        images: Images,
        threat: ThreatModel,
        *,
        batch_size: int,
        seed: int,
        device: torch.device,
        balanced: bool = False,
        group: ProcessGroup | None = None,
    ) -> None:
        """If it is `balanced`, every class counts alike in its results, whatever its size.

        The processes of the `group` take turns with the batches, and all must make the same calls.
        """
        self.images, self.threat, self.device = images.to(device), threat, device
        self.seed, self._group = derive_seed(seed, "held-out check"), group or ProcessGroup()
        # The order is shuffled, because the search network normalises by each batch's own statistics.
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(self.seed))
        self._rows = even_batches(order, batch_size)
        self._ids = on_device(self._rows, device)
        self._labels = on_device([images.labels[rows] for rows in self._rows], device)
        self._truth = images.labels[order]
        self._by_class = 1 / class_sizes(self._truth).double()
        self._weights = self._by_class if balanced else torch.ones_like(self._by_class)

    def answers(self, model: nn.Module) -> Answers:
        with torch.no_grad():
            (predicted,) = self._per_image(
                model, lambda x, _, draws: [self._predicted(model, x, draws)]
            ).long()
        correct, classes = predicted == self._truth, len(self._truth.unique())
        return Answers(
            accuracy=self._mean(correct),
            class_mean=float(self._by_class[correct].sum()) / classes,
            chance=1 / classes,
            is_constant=bool(predicted.bincount().max() >= _NEARLY_ALL * len(predicted)),
        )

    def accuracy(self, model: nn.Module, *, pgd_steps: int, small_steps: bool = False) -> float:
        """An image must also withstand many `small_steps`, if asked.

        A network that was trained on a few large steps can learn to beat those alone, and so fool a check
        that takes large steps too.
        """
        is_random = small_steps and self._is_random(model)

        def measure(x: Tensor, y: Tensor, generator: ImageGenerator) -> list[Tensor]:
            correct = _correct(model, pgd_examples(model, x, y, self.threat, generator, steps=pgd_steps), y)
            if small_steps:
                correct &= self._withstands_small_steps(model, x, y, generator, is_random)
            return [correct]

        return self._mean(*self._per_image(model, measure))

    def accuracy_under(self, model: nn.Module, attack: Callable[..., Tensor]) -> float:
        def measure(x: Tensor, y: Tensor, generator: ImageGenerator) -> list[Tensor]:
            return [_correct(model, attack(model, x, y, self.threat, generator), y)]

        # An attack may change its batch's size from call to call, and each size would be tuned anew.
        return self._mean(*self._per_image(model, measure, keeps_shapes=False))

    def measures(self, model: nn.Module, *, pgd_steps: int) -> Measures:
        clean, robust, loss = map(
            self._mean, self._per_image(model, partial(self._measured, model, pgd_steps))
        )
        if not math.isfinite(loss):
            raise DivergedError(f"The loss on held-out images is {loss}. Try a lower lr.")
        return Measures(clean=clean, robust=robust, loss=loss)

    def accuracy_by_mode(self, model: nn.Module, *, pgd_steps: int) -> tuple[float, float]:
        """Accuracy in eval mode, then in train mode, on two batches of examples made in eval mode."""

        def measure(x: Tensor, y: Tensor, generator: ImageGenerator) -> list[Tensor]:
            x_adv = pgd_examples(model, x, y, self.threat, generator, steps=pgd_steps)
            with kept_as_it_is(model):  # Train mode moves batch norm's statistics.
                return [_correct(model.train(mode), x_adv, y) for mode in (False, True)]

        in_eval_mode, in_train_mode = self._per_image(model, measure, batches=2).float().mean(1).tolist()
        return in_eval_mode, in_train_mode

    def near_chance(self, accuracy: float) -> bool:
        """Whether `accuracy` has come under a tenth of the way from naming the commonest class to perfect."""
        chance = float(self._truth.bincount(self._weights).max() / self._weights.sum())
        return accuracy < chance + 0.1 * (1 - chance)

    def _predicted(self, model: nn.Module, x: Tensor, generator: ImageGenerator) -> Tensor:
        return model(x).argmax(1)

    def _measured(
        self, model: nn.Module, steps: int, x: Tensor, y: Tensor, generator: ImageGenerator
    ) -> list[Tensor]:
        x_adv = pgd_examples(model, x, y, self.threat, generator, steps=steps)
        with torch.no_grad():
            logits = model(x_adv)
        return [_correct(model, x, y).float(), (logits.argmax(1) == y).float(), cross_entropy(logits, y)]

    def _is_random(self, model: nn.Module) -> bool:
        def measure(x: Tensor, *_: object) -> list[Tensor]:
            return [torch.isclose(model(x), model(x), rtol=1e-3, atol=1e-4, equal_nan=True).all(1)]

        with torch.no_grad():
            return not self._per_image(model, measure, batches=1).all()

    def _mean(self, values: Tensor) -> float:
        return float((values.double() * self._weights).sum() / self._weights.sum())

    def _per_image(
        self, model: nn.Module, measure: Measure, batches: int | None = None, *, keeps_shapes: bool = True
    ) -> Tensor:
        """On the CPU, a row for each result and a column for each image of the first `batches`, or of all."""
        group, sizes = self._group, [len(rows) for rows in self._rows[:batches]]
        own = range(group.rank, len(sizes), group.size)

        def measured() -> Tensor:
            # A process without a batch repeats the first, to learn how many results there are.
            numbers, found = own or [0], {}
            pixels = pixel_batches(self.images, [self._rows[number] for number in numbers], self.device)
            for number, x in zip(numbers, pixels, strict=True):
                with seeded_globals(derive_seed(self.seed, number), self.device):
                    generator = ImageGenerator(self.seed, self._ids[number])
                    found[number] = torch.stack(list(measure(x, self._labels[number], generator)))
            blank = torch.zeros_like(found[numbers[0]][:, :1])
            columns = [
                found[number] if number in own else blank.expand(-1, size)
                for number, size in enumerate(sizes)
            ]
            return torch.cat(columns, 1).cpu().double()

        model.eval()
        with autotuned(self.device) if keeps_shapes else nullcontext():
            group.add_up([table := group.together(measured)])
        return table

    def _withstands_small_steps(
        self, model: nn.Module, x: Tensor, y: Tensor, generator: ImageGenerator, is_random: bool
    ) -> Tensor:
        """Whether each image is classified correctly at every point of the attack's path.

        A random model errs by chance at some point of any path, so there only the last counts.
        """
        verdicts = []

        def loss(x_adv: Tensor) -> Tensor:
            logits = model(x_adv)
            verdicts.append(logits.argmax(1) == y)
            return log_odds(logits, y)

        start, step = self.threat.sample(x, generator), _SMALL_STEP * self.threat.eps
        last = ascend(loss, x, start, self.threat, steps=SMALL_STEPS, step=step)
        return torch.stack([*([] if is_random else verdicts), _correct(model, last, y)]).all(0)


@torch.no_grad()
def _correct(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    return model(x).argmax(1) == y
