"""Counting the passes that an attack spends on each image, without its help."""

import torch
from torch import Tensor

from robustbench_nas.core.threat import ThreatModel

_CANDIDATES = 8


class PassCounter:
    """Counts an attack's passes. Each input of the model is charged to the nearest clean image."""

    def __init__(self, x: Tensor, y: Tensor, threat: ThreatModel) -> None:
        self._x, self._y, self._threat = x, y, threat
        self._half_squares = x.flatten(1).square().sum(1) / 2
        self.forward, self.backward = x.new_zeros(len(x)), x.new_zeros(len(x))
        self._first_success = x.new_full((len(x),), torch.inf)

    def note(self, inputs: Tensor, logits: Tensor, passes: int) -> None:
        points = inputs.detach().to(self._x)
        if points.shape[1:] != self._x.shape[1:]:
            return
        owners = self._nearest(points)
        cost = points.new_full((len(points),), passes)
        self.forward.index_add_(0, owners, cost)
        fooled = (logits.argmax(1) != self._y[owners]) & self._threat.allows(points, self._x[owners])
        spent = (self.forward + self.backward)[owners].masked_fill(~fooled, torch.inf)
        self._first_success.scatter_reduce_(0, owners, spent, "amin")

        def on_backward(_gradient: Tensor) -> None:
            self.backward.index_add_(0, owners, cost)

        if inputs.requires_grad:
            inputs.register_hook(on_backward)

    def _nearest(self, points: Tensor) -> Tensor:
        """Finds the nearest image in the threat's norm, among the few nearest in L2, which is quick."""
        closeness = points.flatten(1) @ self._x.flatten(1).T - self._half_squares
        candidates = closeness.topk(min(_CANDIDATES, len(self._x))).indices
        sizes = torch.stack([self._threat.size(points - self._x[rows]) for rows in candidates.T], 1)
        return candidates.gather(1, sizes.argmin(1, keepdim=True))[:, 0]

    def passes_to_break(self, broken: Tensor) -> Tensor:
        """Counts passes up to the first allowed input that fooled the model: infinite if not `broken`."""
        return self._first_success.minimum(self.forward + self.backward).masked_fill(~broken, torch.inf)
