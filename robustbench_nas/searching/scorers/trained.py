"""The two scorers that train: with shared weights, and from scratch."""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

from pydantic import Field

from robustbench_nas.core.values import Count
from robustbench_nas.searching.scorers.protocol import Objective
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.training.recipes.fast import fast
from robustbench_nas.training.settings import LoopSettings, TrainSettings

HALVING = 3
"""Each further rung keeps one network in this many, and trains it this many times as long."""
_IMAGES = 11_520
_CHECK = {"held_out": 1000, "check_steps": 3}


@dataclass(frozen=True, kw_only=True)
class SharedWeights:
    """The paper's: each trial trains its ops in one large network for an epoch, and is then checked."""

    objective: Objective | None = None
    """None mixes clean and robust accuracy by `search.robust_weight`."""


@dataclass(frozen=True, kw_only=True)
class Training:
    """A short training from scratch, with the recipe `fast`."""

    version: ClassVar[int] = 2
    objective: Objective = "loss"
    images: Annotated[Count, Field(ge=2, le=10**9)] | None = None
    """How many images a trial trains on. None takes `search.epoch_images`, or else 11,520."""
    rungs: Annotated[Count, Field(le=6)] = 1
    """With more than one, successive halving picks the winner."""

    def schedule(self, settings: SearchSettings, rung: int, available: int) -> TrainSettings:
        """How to train at that rung, counted from 0, with `available` images beside the held-out ones."""
        images = (self.images or settings.epoch_images or _IMAGES) * HALVING**rung
        epochs = math.ceil(images / available)
        length = {"epochs": epochs, "epoch_images": max(2, images // epochs), "held_out": 0}
        return TrainSettings(**settings.model_dump(include=set(LoopSettings.model_fields)) | length)


def rung_sizes(trials: int, scorer: object) -> list[int]:
    """How many networks are judged at each rung, at most."""
    rungs = scorer.rungs if isinstance(scorer, Training) else 1
    return [trials, *(max(2, math.ceil(trials / HALVING**rung)) for rung in range(1, rungs))]


def with_fast_recipe(settings: SearchSettings, available: int) -> SearchSettings:
    """The keys that the user wrote, and the recipe's for the rest."""
    recipe = fast()
    # A trial is over before flips could help, and they would harm digits.
    keys: dict[str, Any] = {
        key: value
        for key, value in recipe["train"].items()
        if key in LoopSettings.model_fields and key not in ("flip", "epoch_images")
    }
    keys |= _CHECK | {"held_out": min(_CHECK["held_out"], settings.held_out_images(available))}
    return SearchSettings(**keys | settings.model_dump(exclude_unset=True))


def default_defense() -> str:
    return fast()["defenses"][0]
