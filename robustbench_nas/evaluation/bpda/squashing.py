"""Undoing a sigmoid, tanh or softmax where no single tensor before it can be taken for the logits.

That is so in TorchScript, which shows none of its calls, and in an ensemble that averages squashed outputs.
Both leave their steps in autograd's graph.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robustbench_nas.evaluation.bpda.gaps import as_if, straight
from robustbench_nas.evaluation.bpda.tail import agreeing
from robustbench_nas.evaluation.probes.gradient_errors import graph_nodes
from robustbench_nas.runtime.torch_internals import saved

_FLOAT = torch.finfo(torch.float32)
_SOFTMAX = "SoftmaxBackward0"
# For each node: the least value that it gives, and its inverse.
_SQUASHES: dict[str, tuple[float, Callable[[Tensor], Tensor]]] = {
    "SigmoidBackward0": (0, lambda values: values.logit(_FLOAT.eps)),
    "TanhBackward0": (-1, lambda values: values.clamp(_FLOAT.eps - 1, 1 - _FLOAT.eps).atanh()),
    _SOFTMAX: (0, lambda values: values.clamp_min(_FLOAT.tiny).log()),
}


def find_squash(output: Tensor) -> str:
    """Returns the name of the node that keeps `output` in a narrow range, or nothing."""
    for name, (least, _) in _SQUASHES.items():
        if output.min() >= least and output.max() <= 1 and _nodes(output, name):
            return name
    return ""


def unsquashed(output: Tensor, name: str) -> Tensor:
    """Returns the values and the gradient from before the nodes called `name`."""
    logits = agreeing(_SQUASHES[name][1](output.detach()), output)
    for node in _nodes(output, name):
        node.register_hook(partial(straight, 1))
    return as_if(logits, output)


def _nodes(output: Tensor, name: str) -> list[Any]:
    # The logarithm of a mean of softmaxes has a sound gradient, so only a last softmax counts.
    nodes: Any = [output.grad_fn] if name == _SOFTMAX else graph_nodes(output)
    return [
        node for node in nodes if node and node.name() == name and saved(node, "result").shape == output.shape
    ]
