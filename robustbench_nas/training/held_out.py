"""Accuracy on held-out training images. Search and checkpoint selection never see the test set."""

import torch
from torch import nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.defenses.adversarial import pgd_examples
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.training.trainer import even_batches


class HeldOutCheck:
    def __init__(
        self, images: Images, threat: ThreatModel, *, batch_size: int, seed: int, device: torch.device
    ) -> None:
        self.images, self.threat, self.device = images.to(device), threat, device
        self.seed = derive_seed(seed, "held-out check")
        # Shuffled, because the search network normalises by each batch's own statistics.
        order = torch.randperm(len(images), generator=torch.Generator().manual_seed(self.seed))
        self._batches = even_batches(order, batch_size)

    def accuracy(self, model: nn.Module, *, pgd_steps: int = 0) -> float:
        model.eval()
        correct = torch.zeros((), dtype=torch.int64, device=self.device)
        with seeded_globals(self.seed, self.device):
            for rows in self._batches:
                x, y = self.images.batch(rows, self.device), self.images.labels[rows].to(self.device)
                if pgd_steps:
                    generator = ImageGenerator(self.seed, rows.to(self.device))
                    x = pgd_examples(model, x, y, self.threat, generator, steps=pgd_steps)
                with torch.no_grad():
                    correct += (model(x).argmax(1) == y).sum()
        return correct.item() / len(self.images)

    def near_chance(self, accuracy: float) -> bool:
        """Whether `accuracy` has come under a tenth of the way from naming the commonest class to perfect."""
        chance = int(self.images.labels.bincount().max()) / len(self.images)
        return accuracy < chance + 0.1 * (1 - chance)
