"""The ways in which a search judges a network: with shared weights, from scratch, or untrained."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import TrialResult
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Count, Fraction
from robustbench_nas.data.traits import DataTraits
from robustbench_nas.defenses.certified import margins_of
from robustbench_nas.plugins.components import create
from robustbench_nas.searching.scorers.protocol import Objective, reward_of, squashed
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.training.choosing.defaults import Keys, for_data, for_shared_weights
from robustbench_nas.training.recipes.fast import fast
from robustbench_nas.training.settings import LoopSettings, TrainSettings

HALVING = 3
"""Each further rung keeps one network in this many, and trains it this many times as long."""
TRIAL_IMAGES, _BOUNDED_AT_ONCE = 11_520, 128
_HELD_OUT, _HELD_OUT_UNTRAINED, _CHECK_STEPS = 1000, 256, 3


class Scoring:
    """What a search asks of its scorer. These are the answers for a function of an untrained network."""

    trains: ClassVar[bool] = False
    shares_weights: ClassVar[bool] = False
    """If so, the trials run inside the search. Otherwise each is a stage."""

    def default_defense(self) -> str | None:
        return None

    def chosen_keys(self, written: SearchSettings, data: DataTraits) -> Keys:
        """For the keys that the user leaves out."""
        return {}

    def completed(self, settings: SearchSettings, available: int) -> SearchSettings:
        held_out = settings.held_out or min(_HELD_OUT_UNTRAINED, settings.held_out_images(available))
        return settings.model_copy(update={"held_out": held_out})

    def rung_sizes(self, trials: int) -> list[int]:
        """How many networks are judged at each rung, at most."""
        return [trials]

    def schedule(self, settings: SearchSettings, rung: int, available: int) -> TrainSettings | None:
        """How to train at that rung, counted from 0, with `available` images beside the held-out ones."""
        return None

    def reward(self, result: TrialResult) -> float:
        """A network whose training diverged earns nothing."""
        return 0.0 if result.score is None else squashed(result.score)


@dataclass(frozen=True, kw_only=True)
class SharedWeights(Scoring):
    """The paper's: each trial trains its ops in one large network for an epoch, and is then checked."""

    trains = shares_weights = True
    objective: Objective | Fraction | None = None
    """A number is the weight of robust accuracy, mixed with clean. None is the paper's clean accuracy."""

    def chosen_keys(self, written: SearchSettings, data: DataTraits) -> Keys:
        return for_shared_weights(written, data)

    def completed(self, settings: SearchSettings, available: int) -> SearchSettings:
        return settings


@dataclass(frozen=True, kw_only=True)
class TrainingScorer(Scoring):
    """The scorer `training`: a short training from scratch, with the recipe `fast`.

    A subclass with `__call__` gets each network once it is trained, and scores it as a `Scorer` does.

    >>> class Margin(rb.TrainingScorer):
    ...     def __call__(self, model, x, y, threat, generator):
    ...         return model(x).log_softmax(1).gather(1, y[:, None]).median()
    >>> keys = {"search.scorer": Margin(images=64), "search.trials": 2}
    >>> found = rb.search(dataset="digits", eps=0.1, strategy="random", set=keys, progress=False)
    """

    trains = True
    version: ClassVar[int] = 2
    objective: Objective = "loss"
    images: Annotated[Count, Field(ge=2, le=10**9)] | None = None
    """How many images a trial trains on. None takes `search.epoch_images`, or else 11,520."""
    rungs: Annotated[Count, Field(le=6)] = 1
    """With more than one, successive halving picks the winner."""

    def __post_init__(self) -> None:
        if not (1 <= self.rungs <= 6 and (self.images is None or self.images >= 2)):
            raise InputError("A scorer trains on at least 2 images, and has 1 to 6 rungs.")

    def default_defense(self) -> str:
        return fast()["defenses"][0]

    def chosen_keys(self, written: SearchSettings, data: DataTraits) -> Keys:
        return for_data(written, data)

    def completed(self, settings: SearchSettings, available: int) -> SearchSettings:
        # A trial is over before flips could help, and they would harm digits.
        shared = LoopSettings.model_fields.keys() - {"flip", "epoch_images"}
        keys = {key: value for key, value in fast()["train"].items() if key in shared}
        keys |= {"held_out": min(_HELD_OUT, settings.held_out_images(available)), "check_steps": _CHECK_STEPS}
        return SearchSettings(**keys | settings.model_dump(exclude_unset=True))

    def rung_sizes(self, trials: int) -> list[int]:
        return [trials, *(max(2, math.ceil(trials / HALVING**rung)) for rung in range(1, self.rungs))]

    def schedule(self, settings: SearchSettings, rung: int, available: int) -> TrainSettings:
        images = (self.images or settings.epoch_images or TRIAL_IMAGES) * HALVING**rung
        epochs = math.ceil(images / available)
        length = {"epochs": epochs, "epoch_images": max(2, images // epochs), "held_out": 0}
        return TrainSettings(**settings.model_dump(include=set(LoopSettings.model_fields)) | length)

    def reward(self, result: TrialResult) -> float:
        if result.measures and result.score is None:
            return reward_of(result.measures, self.objective)
        return super().reward(result)


@dataclass(frozen=True, kw_only=True)
class CertifiedScorer(TrainingScorer):
    """A short training with the defense `ibp`, scored by the interval loss on held-out images."""

    def default_defense(self) -> str:
        return "ibp"

    @torch.no_grad()
    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> float:
        batches = zip(x.split(_BOUNDED_AT_ONCE), y.split(_BOUNDED_AT_ONCE), strict=True)
        worst = torch.cat([margins_of(model, *batch, threat).high for batch in batches])
        return -float(nn.functional.cross_entropy(worst, y))


def open_scorer(scorer: Component | None) -> Scoring:
    """None stands for shared weights with the paper's reward."""
    plugin = create("scorers", scorer) if scorer else SharedWeights()
    return plugin if isinstance(plugin, Scoring) else Scoring()
