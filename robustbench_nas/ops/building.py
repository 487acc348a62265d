"""From an op's name to a module."""

from torch import nn

from robustbench_nas.core.errors import PluginError
from robustbench_nas.ops.strided import make_safe_for_channels_last
from robustbench_nas.plugins import components
from robustbench_nas.runtime.contiguous import avoid_known_faults


def build_op(name: str, channels: int, stride: int) -> nn.Module:
    component = components.trusted("ops", name)
    try:
        op = components.create("ops", component, channels, stride)
    except Exception as error:
        raise PluginError(
            f"The op {name!r} failed with {channels} channels and stride {stride}: "
            f"{type(error).__name__}: {error}"
        ) from error
    if not isinstance(op, nn.Module):
        raise PluginError(f"The op {name!r} must return a torch.nn.Module, not {type(op).__name__}.")
    make_safe_for_channels_last(op)
    if any(map(_may_pool_with_padding, op.modules())):
        avoid_known_faults(op)
    return op


def _may_pool_with_padding(module: nn.Module) -> bool:
    """A plugin's own class can call anything, whereas ours avoid the faults of CUDA by themselves."""
    known = type(module).__module__.startswith(("torch.nn.", "robustbench_nas."))
    return not known or type(module) is nn.AvgPool2d
