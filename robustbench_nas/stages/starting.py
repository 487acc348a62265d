"""The network as a training starts from it."""

from pathlib import Path
from typing import NamedTuple

from torch import nn

from robustbench_nas.core.component import UsedFile
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.models.building import Architecture, build_model
from robustbench_nas.models.defended import defended
from robustbench_nas.models.io.checkpoints import split_key
from robustbench_nas.models.io.files import read_header
from robustbench_nas.models.io.weights import Loaded, load_weights
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.stages.specs import FineTuning
from robustbench_nas.stages.training_files import check_weights_unchanged


class Start(NamedTuple):
    model: Normalized
    loaded: Loaded


def starting_model(
    architecture: Architecture,
    info: DataInfo,
    weights: UsedFile | None,
    fine_tuning: FineTuning,
    seed: int,
    made: nn.Module | None = None,
) -> Start:
    """No defense has wrapped it yet."""
    model = build_model(architecture, info, seed=seed, new_head=fine_tuning.new_head, made=made)
    loaded = Loaded()
    if weights:
        check_weights_unchanged(weights)
        path = Path(str(weights.path))
        header = read_header(split_key(path)[0])
        saved: nn.Module = defended(model.train(), header.defense if header else None)
        loaded = load_weights(saved, path, info.channels, new_classes=info.classes)
    if fine_tuning.mean and fine_tuning.std:
        model.normalise_by(fine_tuning.mean, fine_tuning.std)
    return Start(model, loaded)
