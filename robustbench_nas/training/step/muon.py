"""Muon (Jordan et al. 2024) for convolution kernels, and Adam for all other weights."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam

_ROUNDS = 3
_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ADAMS_FACTOR, _ADAM_BETAS = 1 / 8, (0.9, 0.99)


class Muon(Adam):
    """A kernel moves along its orthogonalised momentum. Its filters keep a mean square length of 1.

    That fixed length takes the place of weight decay. With `keeps_scales`, it is the length that the filters
    start with, so that trained weights compute what they did. A group that is `plain` is left to Adam.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        *,
        momentum: float,
        dtype: torch.dtype,
        keeps_scales: bool = False,
        **adams_options: Any,
    ) -> None:
        self._momentum, self._dtype = momentum, dtype
        slower = [group | {"lr_factor": _ADAMS_FACTOR} for group in groups]
        super().__init__(slower, betas=_ADAM_BETAS, **adams_options)
        weights = [
            weight for group in self.param_groups if not group.get("plain") for weight in group["params"]
        ]
        scales = {
            weight: float(weight.detach().norm()) / len(weight) ** 0.5 if keeps_scales else 1.0
            for weight in weights
            if weight.dim() == 4
        }
        self._scales = {kernel: scale for kernel, scale in scales.items() if scale}

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            lr = torch.as_tensor(group["lr"] / _ADAMS_FACTOR)
            for weight in group["params"]:
                if weight in self._scales and weight.grad is not None:
                    self._move(weight, weight.grad, lr)
                    weight.grad = None  # Adam passes over a weight without one.
        super().step()

    def _move(self, weight: Tensor, gradient: Tensor, lr: Tensor) -> None:
        if not (state := self.state[weight]):
            # Adam loads no state without a step.
            state.update(step=torch.zeros(()), velocity=torch.zeros_like(weight))
        velocity = state["velocity"].mul_(self._momentum).add_(gradient)
        ahead = gradient.add(velocity, alpha=self._momentum).permute(0, 2, 3, 1)
        update = orthogonalised(ahead.flatten(1).to(self._dtype)).reshape(ahead.shape).permute(0, 3, 1, 2)
        scale = self._scales[weight]
        weight.mul_(scale * len(weight) ** 0.5 / weight.norm().clamp_min(1e-12)).addcmul_(
            update, lr, value=-scale
        )


def orthogonalised(matrix: Tensor) -> Tensor:
    """`matrix` with its singular values moved toward 1, by a few Newton-Schulz rounds."""
    if len(matrix) > matrix.shape[1]:
        return orthogonalised(matrix.T).T
    linear, cubic, quintic = _COEFFICIENTS
    matrix = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(_ROUNDS):
        gram = matrix @ matrix.T
        matrix = matrix.addmm(gram.addmm(gram, gram, beta=cubic, alpha=quintic), matrix, beta=linear)
    return matrix
