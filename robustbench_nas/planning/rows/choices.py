"""Putting the chosen keys beside the user's, and saying what they are."""

from collections.abc import Sequence
from typing import TypeVar

from robustbench_nas.core.component import Component
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.traits import DataTraits
from robustbench_nas.grids.schema import Block
from robustbench_nas.models.traits import NetworkTraits
from robustbench_nas.planning.resolving.plugins import TRAINED
from robustbench_nas.planning.stage_graph import Note
from robustbench_nas.plugins.objects import label
from robustbench_nas.training.choosing.defaults import Keys, for_training, typical_of
from robustbench_nas.training.settings import LoopSettings, TrainSettings

Settings = TypeVar("Settings", bound=LoopSettings)


def completed(written: Settings, chosen: Keys, data: DataTraits) -> tuple[Settings, Keys]:
    """The settings with nothing left open, and all that was chosen for them."""
    if written.flip == "auto":
        chosen = chosen | {"flip": data.is_symmetric}
    return written.model_copy(update=chosen), chosen


def training_settings(
    block: Block,
    data: DataTraits,
    network: NetworkTraits,
    threat: ThreatModel,
    compared: Sequence[TrainSettings] = (),
    *,
    in_grid: bool = False,
) -> tuple[TrainSettings, Keys]:
    """All the `compared` settings get one optimiser, so that they differ only in what the user wrote."""
    written, chosen = block.train, {}
    if block.chooses:
        if "optimizer" not in written.model_fields_set:
            chosen = {
                "optimizer": for_training(typical_of(compared or [written]), data, network, threat)[
                    "optimizer"
                ]
            }
        chosen = chosen | for_training(
            written.model_copy(update=chosen), data, network, threat, in_grid=in_grid
        )
    return completed(written, chosen, data)


def note_on(threat: ThreatModel, defense: Component, chosen: Keys, findings: Sequence[str] = ()) -> Note:
    options = _written({key: value for key, value in defense.options.items() if value is not None})
    findings = [
        *findings,
        *(["the defense's own parameters are trained too"] if TRAINED in defense.uses else []),
    ]
    settings = f"{threat}, with {label(defense.name)}{f' ({options})' if options else ''}"
    return Note(settings + f"; chosen: {_written(chosen)}" * bool(chosen), tuple(findings))


def _written(keys: Keys) -> str:
    return ", ".join(
        f"{key}={str(value).lower() if isinstance(value, bool) else value}" for key, value in keys.items()
    )
