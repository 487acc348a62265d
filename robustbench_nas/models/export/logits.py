"""A model that returns its logits and nothing else."""

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.models.outputs import parts_of, refuse_rival_scores, score_tables


class Logits(nn.Module):
    """The output of `model` that an evaluation takes for the scores. It is chosen once, on the images `x`."""

    def __init__(self, model: nn.Module, x: Tensor, classes: int | None) -> None:
        super().__init__()
        self.model, self.training = model, False
        weights = [weight for weight in model.parameters() if weight.is_floating_point()]
        self.dtype = weights[0].dtype if weights else torch.float32
        output = self._output(x)
        refuse_rival_scores(tables := score_tables(output, len(x), classes or 2))
        (self.place, table), *wider = tables
        self.width = table.shape[1]
        if not table.is_floating_point():
            raise InputError("The model returns classes. Export one that returns a score for each class.")
        if table.shape[1] == classes or "logits" in self.place:
            return
        # Without the number of classes, only features are known not to be the logits.
        doubts = [
            place
            for place, other in wider
            if other.shape != table.shape and not _is_features(other, table, weights)
        ]
        doubts += [
            place
            for place, part in parts_of(output, "output")
            if part.numel() == len(x) and _is_features(table, part, weights)
        ]
        if doubts:
            raise InputError(
                f"The model's logits may be {self.place} or {doubts[0]}. Return them alone, or say how many "
                "classes there are with classes=."
            )

    def forward(self, images: Tensor) -> Tensor:
        part = dict(parts_of(self._output(images), "output"))[self.place]
        # A `squeeze()` in the model takes the batch dimension from a single image, also in the file.
        return part.reshape(-1, self.width).float()

    def _output(self, images: Tensor) -> object:
        # The model gets a copy, since some normalise in place.
        return self.model(images.to(self.dtype, copy=True))


def _is_features(part: Tensor, scores: Tensor, weights: list[nn.Parameter]) -> bool:
    """Whether `scores` is computed from all the weights that `part` is computed from, and from more."""

    def used(tensor: Tensor) -> set[int]:
        if not (weights and tensor.requires_grad):
            return set()
        gradients = torch.autograd.grad(tensor.sum(), weights, retain_graph=True, allow_unused=True)
        return {index for index, gradient in enumerate(gradients) if gradient is not None}

    return used(part) < used(scores)
