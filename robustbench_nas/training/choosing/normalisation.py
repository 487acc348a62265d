"""Finding out how a trained network wants its images, where nothing says so."""

import math

import torch
from torch import Tensor, nn

from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import in_turns
from robustbench_nas.models.classifier import as_classifier
from robustbench_nas.runtime.seeding import seeded_globals

_IMAGES, _FEWEST_IMAGES, _MOST_PIXELS, _AT_A_TIME = 512, 64, 2**21, 32


class Sample:
    """How a model does on some training images."""

    def __init__(self, model: nn.Module, images: Images, classes: int) -> None:
        first = images.batch(torch.arange(min(2, len(images))), "cpu")
        count = min(_IMAGES, max(_FEWEST_IMAGES, _MOST_PIXELS // first[0, 0].numel()))
        rows = in_turns(images.labels)[:count]
        self._gaps: list[float] = []
        with seeded_globals(0), as_classifier(model, first, classes) as classifier, torch.no_grad():
            norms = [
                layer
                for layer in model.modules()
                if isinstance(layer, nn.BatchNorm2d) and layer.track_running_stats
            ]
            hooks = [norm.register_forward_pre_hook(self._note) for norm in norms[:1]]
            answers = [classifier(images.batch(part, "cpu")).argmax(1) for part in rows.split(_AT_A_TIME)]
            for hook in hooks:
                hook.remove()
        labels = images.labels[rows]
        self.correct = torch.cat(answers) == labels
        guessing = float(labels.bincount().max()) / len(rows)
        self.knows_the_classes = float(self.correct.float().mean()) > guessing + 0.3 * (1 - guessing)

    @property
    def surprise(self) -> float:
        """How far the input of its first batch norm is from the statistics that were stored there."""
        return sum(self._gaps)

    def beats(self, other: "Sample") -> bool:
        """Whether it is clearly the model as it was trained. With new classes, its batch norm decides."""
        if not (self.knows_the_classes or other.knows_the_classes):
            return self.surprise < other.surprise
        wins, losses = int((self.correct & ~other.correct).sum()), int((other.correct & ~self.correct).sum())
        return wins - losses > 2 * math.sqrt(wins + losses)

    def _note(self, norm: nn.BatchNorm2d, inputs: tuple[Tensor]) -> None:
        assert norm.running_mean is not None and norm.running_var is not None
        variance, mean = torch.var_mean(inputs[0], (0, 2, 3), correction=0)
        variance, stored = variance + norm.eps, norm.running_var + norm.eps
        spread = variance / stored + stored / variance
        self._gaps.append(float((spread + (mean - norm.running_mean).square() / stored).median()))
