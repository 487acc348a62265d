"""From a block's `[train]` keys, a network and a defense to the spec of a training."""

from collections.abc import Mapping
from typing import Any, TypeVar

from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.traits import DataTraits
from robustbench_nas.grids.schema import Block
from robustbench_nas.models.traits import NetworkTraits
from robustbench_nas.training.defaults import Keys, for_training
from robustbench_nas.training.settings import LoopSettings, TrainSettings

Settings = TypeVar("Settings", bound=LoopSettings)


def completed(written: Settings, chosen: Keys, data: DataTraits) -> tuple[Settings, Keys]:
    """The settings with nothing left open, and all that was chosen for them."""
    if written.flip == "auto":
        chosen = chosen | {"flip": data.is_symmetric}
    return written.model_copy(update=chosen), chosen


def training_settings(
    block: Block, data: DataTraits, network: NetworkTraits, threat: ThreatModel
) -> tuple[TrainSettings, Keys]:
    chosen = for_training(block.train, data, network, threat) if block.chooses else {}
    return completed(block.train, chosen, data)


def as_keys(chosen: Mapping[str, Any]) -> str:
    """As a user would write them."""
    values = (str(value).lower() if isinstance(value, bool) else value for value in chosen.values())
    return ", ".join(f"{key}={value}" for key, value in zip(chosen, values, strict=True))
