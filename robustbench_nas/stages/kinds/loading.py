"""The stage of a model that comes with its weights."""

from pathlib import Path
from typing import Literal

import torch
from torch import nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import ModelResult
from robustbench_nas.data.datasets import open_dataset
from robustbench_nas.models.cost import count_parameters, watched_multiply_adds
from robustbench_nas.models.io.checkpoints import split_key
from robustbench_nas.stages.context import Computed, Context
from robustbench_nas.stages.inputs import open_data, open_given
from robustbench_nas.stages.specs import GivenModel, ModelStage, Planned
from robustbench_nas.stages.work import Workload
from robustbench_nas.store.run_folder import RunFolder


class LoadSpec(ModelStage):
    kind: Literal["load"] = "load"
    path: GivenModel
    fingerprint: str

    def run(self, context: Context) -> Computed:
        model, (info, images) = (
            self.model(context.run, context.data_dir),
            open_data(self.data, context.data_dir),
        )
        counted = watched_multiply_adds(model, images.batch(torch.arange(1), "cpu"), info.classes)
        return Computed(ModelResult(parameters=count_parameters(model), multiply_adds=counted))

    def model(self, run: RunFolder, data_dir: Path | None) -> nn.Module:
        model, fingerprint = open_given(self.path, open_dataset(self.data.dataset, data_dir))
        if fingerprint != self.fingerprint:
            raise InputError(f"The model {self.path.name} changed after the run was planned. Run it again.")
        return model

    def workload(self, planned: Planned) -> Workload:
        data, dataset = (
            open_data(self.data, planned.data_dir),
            open_dataset(self.data.dataset, planned.data_dir),
        )
        return Workload(
            self.key, *data, self.threads, lambda: open_given(self.path, dataset)[0], is_given=True
        )

    @property
    def weights_file(self) -> Path:
        return split_key(Path(self.path.weights or self.path.name))[0]
