"""The threat model: a kind of threat with its budget."""

from __future__ import annotations

from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, cast

from pydantic import Field

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.smoothing import Smoothing
from robustbench_nas.core.values import Frozen, parse_number

if TYPE_CHECKING:
    from torch import Tensor

    from robustbench_nas.attacks.randomness import ImageGenerator
    from robustbench_nas.threats.base import Threat
    from robustbench_nas.threats.norm import Norm

NORMS = ("linf", "l2", "l1")
PIXEL_TOLERANCE = 1e-6  # This is a few float32 roundings of a value in [0, 1].


class ThreatModel(Frozen):
    """Images in [0, 1] may move by at most `eps` in `norm`. Methods take batches.

    Attacks and defenses are handed one, and make their perturbations with it.

    >>> threat = rb.ThreatModel.parse("8/255")
    >>> x_adv = threat.project(images + 0.1, images)
    >>> bool(threat.allows(x_adv, images).all())
    True
    """

    norm: str
    """The name of the kind of threat, such as "linf" or "patch"."""
    eps: float
    plugin: Component | None = Field(None, exclude_if=lambda plugin: plugin is None, repr=False)
    """The kind of threat, unless that is built in."""
    smoothing: Smoothing | None = Field(None, exclude_if=lambda smoothing: smoothing is None, repr=False)
    """If it is set, the model's smoothed classifier is attacked and certified in the model's place."""

    @classmethod
    def parse(cls, eps: float | str, norm: str = "linf", base: Path = Path()) -> ThreatModel:
        """The threat model as a user wrote it. The path of a `file.py:name` starts at `base`."""
        from robustbench_nas.plugins.threats import resolve_threat

        try:
            budget = parse_number(eps)
        except ValueError as error:
            raise InputError(f"eps: {error}.") from None
        if not 0 <= budget < float("inf"):
            raise InputError(f"eps must be finite and at least 0, not {eps}.")
        name, plugin = resolve_threat(norm, base)
        threat = cls(norm=name, eps=budget, plugin=plugin)
        vars(threat)["written"] = norm
        threat.kind.check(budget)
        return threat

    @cached_property
    def written(self) -> str:
        """The text from which `parse` makes its kind again."""
        return self.norm

    @cached_property
    def kind(self) -> Threat:
        """The plugin that does the work. It loads on first use, so that reports need neither it nor torch."""
        from robustbench_nas.plugins.threats import open_threat

        return cast("Threat", open_threat(self.plugin or Component(name=self.norm)))

    @property
    def ball(self) -> Norm:
        """Its kind, for the code that serves only the norms."""
        return cast("Norm", self.kind)

    @property
    def is_empty(self) -> bool:
        """Whether it allows only the clean image. A user's kind may allow more even at eps 0."""
        return self.eps == 0 and self.plugin is None

    @property
    def for_probes(self) -> ThreatModel:
        """The ball in which the model's own gradients are examined."""
        return self if self.kind.order else ThreatModel(norm="linf", eps=0 if self.is_empty else 8 / 255)

    def refuse_unless_served(self, plugin: object, what: str) -> None:
        """Raises InputError if `plugin` lists its `threats`, and this is not among them."""
        if not self.is_served_by(plugin):
            names = (getattr(one, "__name__", str(one)) for one in _served(plugin))
            raise InputError(f"{what} works in {', '.join(names)}, but not in {self.norm}.")

    def is_served_by(self, plugin: object) -> bool:
        name, served = self.plugin.name if self.plugin else self.norm, _served(plugin)
        return not served or any(
            one.__name__ == type(self.kind).__name__ if isinstance(one, type) else one == name
            for one in served
        )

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

    def __hash__(self) -> int:
        return hash((self.norm, self.eps))

    def without_paths(self) -> ThreatModel:
        """The same threat model, as a table names it on any machine."""
        return self.model_copy(update={"plugin": self.plugin and self.plugin.without_paths()})

    def __str__(self) -> str:
        return self.qualified(f"{self.norm} eps {self.budget}")

    def qualified(self, text: str) -> str:
        """`text`, followed by how the model is smoothed, if it is."""
        return f"{text}, {self.smoothing}" if self.smoothing else text

    def flat(self) -> dict[str, str | float]:
        """Its fields, for a line of a table."""
        return self.model_dump(exclude={"smoothing", "plugin"}) | dict(self.smoothing or ())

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
        return self.kind.size(delta)

    def steepest(self, gradient: Tensor) -> Tensor:
        """The unit-norm step that gains most along `gradient`; zero where it is zero or NaN."""
        return self.kind.steepest(gradient.nan_to_num())

    def step(self, point: Tensor, gradient: Tensor, length: float | Tensor, x: Tensor) -> Tensor:
        """The allowed image near `x` that a step of `length` along `gradient` leads to from `point`."""
        return self.kind.step(point, gradient.nan_to_num(), length, x, self.eps)

    def project(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """The image nearest to `x_adv` that is in both the ball around `x` and the pixel range."""
        return self.kind.project(x_adv, x, self.eps)

    def sample(self, x: Tensor, generator: ImageGenerator) -> Tensor:
        """A random allowed image near each `x`: uniform in L-infinity, and of uniform radius in L2 and L1."""
        return self.kind.sample(x, self.eps, generator)

    def allows(self, x_adv: Tensor, x: Tensor) -> Tensor:
        """Whether each image is in the ball and the pixel range, up to rounding. NaN is not."""
        pixels = x_adv.flatten(1)
        in_range = (pixels.amin(1) >= -PIXEL_TOLERANCE) & (pixels.amax(1) <= 1 + PIXEL_TOLERANCE)
        return in_range & self.kind.allows(x_adv, x, self.eps)


def _served(plugin: object) -> tuple[object, ...]:
    served = getattr(plugin, "threats", None) or ()
    return (served,) if isinstance(served, str | type) else tuple(served)
