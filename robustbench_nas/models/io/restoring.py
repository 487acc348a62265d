"""Rebuilding a model that rbnas trained."""

from pathlib import Path

import torch
from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import PluginError
from robustbench_nas.models.building import Architecture, build_model
from robustbench_nas.models.defended import defended
from robustbench_nas.models.io.files import Header
from robustbench_nas.models.io.weights import load_weights
from robustbench_nas.models.outputs import score_tables
from robustbench_nas.runtime.seeding import seeded_globals


def restore(file: Path, header: Header, architecture: Architecture) -> nn.Module:
    """The model, in eval mode. `architecture` is the header's, or the Python file that the user named."""
    if isinstance(architecture, Component) and architecture.options.get("pretrained") is True:
        # The file has every weight, so none is downloaded.
        architecture = architecture.model_copy(
            update={"options": architecture.options | {"pretrained": False}}
        )
    model = defended(build_model(architecture, header.data, seed=0, new_head=header.new_head), header.defense)
    load_weights(model.train(), file, header.data.channels)  # Some layers merge their weights in eval mode.
    return model.eval()


@torch.no_grad()
def check_restores(trained: nn.Module, restored: nn.Module, x: Tensor) -> None:
    """Attacks get the restored model, so it must answer as the trained one does. Both are on the CPU."""
    answers = []
    for model in (trained, restored):
        with seeded_globals(0), torch.compiler.set_stance("force_eager"):
            answers.append(score_tables(model.eval()(x.clone()), len(x), 2)[0][1])
    if not torch.allclose(answers[0], answers[1], rtol=1e-3, atol=1e-3, equal_nan=True):
        raise PluginError(
            "The saved model computes something else than the trained one. The network, an op or the "
            "defense's wrapper must keep every tensor in a parameter or a persistent buffer."
        )
