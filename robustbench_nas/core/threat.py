"""The threat model: the only code that samples, projects and checks a perturbation."""

from __future__ import annotations

from typing import TYPE_CHECKING, Literal

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.values import Frozen, parse_number

if TYPE_CHECKING:
    from torch import Tensor

    from robustbench_nas.attacks.randomness import ImageGenerator

PIXEL_TOLERANCE = 1e-6  # a few float32 roundings of a value in [0, 1]
_TINY = 1e-30


def per_image(values: Tensor, like: Tensor) -> Tensor:
    """One value per image, shaped to broadcast over the batch `like`."""
    return values.reshape(-1, *[1] * (like.dim() - 1))


class ThreatModel(Frozen):
    """Images in [0, 1] may move by at most `eps` in `norm`. Methods take batches."""

    norm: Literal["linf", "l2"]
    eps: float

    @classmethod
    def parse(cls, eps: float | str, norm: str = "linf") -> ThreatModel:
        """The threat model as a user wrote it."""
        try:
            budget = parse_number(eps)
        except ValueError as error:
            raise InputError(f"eps: {error}.") from None
        if not 0 <= budget < float("inf"):
            raise InputError(f"eps must be finite and at least 0, not {eps}.")
        name = str(norm).lower()
        if name not in ("linf", "l2"):
            raise InputError(f"Unknown norm {norm!r}. Choose from: linf, l2.")
        if name == "linf" and budget > 1:
            raise InputError(
                f"eps {budget:g} is more than the whole pixel range, [0, 1]. Did you mean {budget:g}/255?"
            )
        return cls.model_validate({"norm": name, "eps": budget})

    def __str__(self) -> str:
        return f"{self.norm} eps {self.budget}"

    @property
    def budget(self) -> str:
        """eps as people write it."""
        levels = self.eps * 255
        is_fraction = 0 < levels < 50 and abs(levels - round(levels)) < 1e-12
        return f"{round(levels)}/255" if is_fraction else f"{self.eps:.12g}"

    def with_eps(self, eps: float) -> ThreatModel:
        return ThreatModel(norm=self.norm, eps=eps)

    def default_step(self, steps: int) -> float:
        """A step size with which `steps` steps can cross the ball."""
        return min(self.eps, max(self.eps / 4, 2.5 * self.eps / steps))

    def size(self, delta: Tensor) -> Tensor:
        """The norm of each perturbation."""
        flat = delta.flatten(1)
        return flat.abs().amax(1) if self.norm == "linf" else flat.norm(dim=1)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The unit-norm step that gains most along `gradient`; zero where it is zero or NaN."""
        gradient = gradient.nan_to_num()
        if self.norm == "linf":
            return gradient.sign()
        # Scaled first: the squares of a saturated model's gradients underflow.
        scaled = gradient / per_image(gradient.flatten(1).abs().amax(1).clamp_min(_TINY), gradient)
        return scaled / per_image(self.size(scaled).clamp_min(_TINY), scaled)

    def project(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """The image nearest to `x_adv` that is in both the ball around `x` and the pixel range."""
        if self.norm == "linf":
            return x_adv.clamp(x - self.eps, x + self.eps).clamp(0, 1)
        delta = x_adv - x
        wanted, room = delta.flatten(1).square(), (x_adv.clamp(0, 1) - x).flatten(1).square()
        # Pixels that stop at 0 or 1 leave budget to the others. Newton's method finds the squared
        # shrink factor from below, so each round stays inside the ball.
        factor = (self.eps**2 / wanted.sum(1, keepdim=True).clamp_min(1e-12)).clamp(max=1)
        for _ in range(4):
            stopped = factor * wanted >= room
            spare = (self.eps**2 - (room * stopped).sum(1, keepdim=True)).clamp_min(0)
            moving = (wanted * ~stopped).sum(1, keepdim=True).clamp_min(1e-12)
            factor = (spare / moving).clamp(min=factor).clamp(max=1)
        return (x + delta * per_image(factor.clamp_min(_TINY).sqrt(), x)).clamp(0, 1)

    def sample(self, x: Tensor, generator: ImageGenerator) -> Tensor:
        """A random allowed image near each `x`: uniform in L-infinity, of uniform radius in L2."""
        if self.norm == "linf":
            delta = 2 * generator.uniform(*x.shape[1:]) - 1
        else:
            delta = self.steepest(generator.normal(*x.shape[1:])) * per_image(generator.uniform(), x)
        return (x + self.eps * delta).clamp(0, 1)

    def allows(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """Whether each image is in the ball and the pixel range, up to rounding. NaN is not."""
        slack = PIXEL_TOLERANCE if self.norm == "linf" else 1e-5 * (1 + self.eps)
        pixels = x_adv.flatten(1)
        in_range = (pixels.amin(1) >= -PIXEL_TOLERANCE) & (pixels.amax(1) <= 1 + PIXEL_TOLERANCE)
        return in_range & (self.size(x_adv - x) <= self.eps + slack)
