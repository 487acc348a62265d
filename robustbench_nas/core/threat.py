"""The threat model: the only code that samples, projects and checks a perturbation."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pydantic import Field

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.norms import NORMS, PIXEL_TOLERANCE, NormName
from robustbench_nas.core.smoothing import Smoothing
from robustbench_nas.core.values import Frozen, parse_number

if TYPE_CHECKING:
    from torch import Tensor

    from robustbench_nas.attacks.randomness import ImageGenerator


class ThreatModel(Frozen):
    """Images in [0, 1] may move by at most `eps` in `norm`. Methods take batches.

    Attacks and defenses are handed one, and make their perturbations with it.

    >>> threat = rb.ThreatModel.parse("8/255")
    >>> x_adv = threat.project(images + 0.1, images)
    >>> bool(threat.allows(x_adv, images).all())
    True
    """

    norm: NormName
    eps: float
    smoothing: Smoothing | None = Field(None, exclude_if=lambda smoothing: smoothing is None, repr=False)
    """If it is set, the model's smoothed classifier is attacked and certified in the model's place."""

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
        if name not in NORMS:
            raise InputError(f"Unknown norm {norm!r}. Choose from: {', '.join(NORMS)}.")
        if name == "linf" and budget > 1:
            raise InputError(
                f"eps {budget:g} is more than the whole pixel range, [0, 1]. Did you mean {budget:g}/255?"
            )
        return cls.model_validate({"norm": name, "eps": budget})

    def smoothed(self, sigma: float | str | None) -> ThreatModel:
        """The same threat to the classifier that is smoothed with `sigma`. None changes nothing."""
        if sigma is None:
            return self
        try:
            deviation = parse_number(sigma)
        except ValueError as error:
            raise InputError(f"sigma: {error}.") from None
        if not 0 < deviation < float("inf"):
            raise InputError(f"sigma must be finite and above 0, not {sigma}.")
        if self.norm != "l2":
            raise InputError(f"Smoothing with sigma is for the norm l2, not {self.norm}. Set the norm to l2.")
        return self.model_copy(update={"smoothing": Smoothing(sigma=deviation)})

    def __str__(self) -> str:
        return self.qualified(f"{self.norm} eps {self.budget}")

    def qualified(self, text: str) -> str:
        """`text`, followed by how the model is smoothed, if it is."""
        return f"{text}, {self.smoothing}" if self.smoothing else text

    def flat(self) -> dict[str, str | float]:
        """Its fields, for a line of a table."""
        return self.model_dump(exclude={"smoothing"}) | dict(self.smoothing or ())

    @property
    def budget(self) -> str:
        """eps as people write it."""
        levels = self.eps * 255
        is_fraction = 0 < levels < 50 and abs(levels - round(levels)) < 1e-12
        return f"{round(levels)}/255" if is_fraction else f"{self.eps:.12g}"

    def with_eps(self, eps: float | Tensor) -> ThreatModel:
        """The same norm with another budget."""
        # The built-in defenses get a tensor, so that a recorded training step can take another value.
        return self.model_copy(update={"eps": float(eps) if isinstance(eps, int) else eps})

    def default_step(self, steps: int) -> float:
        """A step size with which `steps` steps can cross the ball."""
        return self.eps * min(1, max(1 / 4, 2.5 / steps))

    def size(self, delta: Tensor) -> Tensor:
        """The norm of each perturbation."""
        return NORMS[self.norm].size(delta)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The unit-norm step that gains most along `gradient`; zero where it is zero or NaN."""
        return NORMS[self.norm].steepest(gradient.nan_to_num())

    def project(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """The image nearest to `x_adv` that is in both the ball around `x` and the pixel range."""
        return NORMS[self.norm].project(x_adv, x, self.eps)

    def sample(self, x: Tensor, generator: ImageGenerator) -> Tensor:
        """A random allowed image near each `x`: uniform in L-infinity, else of uniform radius."""
        return (x + self.eps * NORMS[self.norm].sample(x, generator)).clamp(0, 1)

    def allows(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """Whether each image is in the ball and the pixel range, up to rounding. NaN is not."""
        pixels = x_adv.flatten(1)
        in_range = (pixels.amin(1) >= -PIXEL_TOLERANCE) & (pixels.amax(1) <= 1 + PIXEL_TOLERANCE)
        return in_range & (self.size(x_adv - x) <= self.eps + NORMS[self.norm].slack(self.eps))
