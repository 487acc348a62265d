"""Small networks on which a device must agree with the CPU: one for each op and each speed switch."""

import copy
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import partial
from typing import Literal

import torch
from torch import Tensor, nn

from robustbench_nas.core.values import Frozen
from robustbench_nas.ops.building import build_op
from robustbench_nas.plugins.registry import available
from robustbench_nas.runtime.call_check import relative_gap
from robustbench_nas.runtime.devices import autotuned
from robustbench_nas.runtime.precision import full_precision
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.self_check import collected_self_checks, proven
from robustbench_nas.runtime.torch_internals import is_compiler_failure

_CHANNELS, _IMAGES = 8, (4, 3, 16, 16)
# One ReLU that rounding tips the other way moves the gradient of so small a network by about 1%.
_TOLERANCE, _BF16_TOLERANCE = 0.03, 0.1

Results = dict[str, Tensor]


class Check(Frozen):
    kind: Literal["op", "switch"]
    name: str
    state: Literal["ok", "failed", "unavailable"]
    detail: str


class _MismatchError(Exception):
    """The device computed something else than the CPU."""


def run_checks(device: torch.device) -> Iterator[Check]:
    for name in available("ops"):
        yield _outcome("op", name, partial(_check_op, name), device)
    bf16 = partial(torch.autocast, device.type, torch.bfloat16)
    yield _outcome("switch", "bf16", partial(_check_switch, bf16, tolerance=_BF16_TOLERANCE), device)
    if device.type == "cuda":
        tf32 = partial(torch.backends.cudnn.flags, enabled=True, allow_tf32=True)
        yield _outcome("switch", "tf32", partial(_check_switch, tf32), device)
        yield _outcome("switch", "autotuner", partial(_check_switch, partial(autotuned, device)), device)
        yield _outcome("switch", "fused", _check_fused, device)
    yield _outcome("switch", "compile", _check_compile, device)


def _outcome(
    kind: Literal["op", "switch"], name: str, check: Callable[[torch.device], str], device: torch.device
) -> Check:
    result = partial(Check, kind=kind, name=name)
    try:
        with full_precision(device), seeded_globals(0, device):
            return result(state="ok", detail=check(device))
    except _MismatchError as error:
        return result(state="failed", detail=str(error))
    except Exception as error:
        # A machine with no compiler cannot use that switch, but it computes nothing wrong.
        state = "unavailable" if is_compiler_failure(error) else "failed"
        return result(state=state, detail=f"{type(error).__name__}: {error}".splitlines()[0])


def _check_op(name: str, device: torch.device) -> str:
    model, x = _network(*(build_op(name, _CHANNELS, stride) for stride in (1, 2)))
    expected = _results(model, x)
    model, x = _moved(model, x, device)
    with collected_self_checks() as checks, proven(model, x, device, training=True):
        agreement = _agreement(_results(model, x), expected)
    return "; ".join([agreement, *(f"avoided: {fault}" for check in checks for fault in check.avoided)])


def _check_switch(
    switch: Callable[[], AbstractContextManager[object]], device: torch.device, tolerance: float = _TOLERANCE
) -> str:
    model, x = _smooth_network()
    expected = _results(model, x)
    with switch():
        return _agreement(_results(*_moved(model, x, device)), expected, tolerance)


def _check_compile(device: torch.device) -> str:
    model, x = _smooth_network()
    compiled, moved_x = _moved(model, x, device)
    compiled.compile()
    return _agreement(_results(compiled, moved_x), _results(model, x))


def _check_fused(device: torch.device) -> str:
    def steps(model: nn.Module, x: Tensor, fused: bool) -> Results:
        found = {}
        for optimizer_class in (partial(torch.optim.SGD, momentum=0.9), torch.optim.Adam):
            optimizer = optimizer_class(model.parameters(), lr=0.01, weight_decay=0.01, fused=fused)
            before = _joined(*model.parameters()).detach()
            for _ in range(2):
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
            found[f"steps of {type(optimizer).__name__}"] = _joined(*model.parameters()) - before
        return found

    model, x = _smooth_network()
    return _agreement(steps(*_moved(model, x, device), fused=True), steps(model, x, fused=False))


def _network(*middle: nn.Module) -> tuple[nn.Module, Tensor]:
    model = nn.Sequential(nn.Conv2d(3, _CHANNELS, 3, padding=1), *middle, nn.Conv2d(_CHANNELS, 4, 3))
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d) and module.affine:
            nn.init.ones_(module.weight)  # Some ops start with a scale of zero, which would hide a branch.
    return model.eval(), torch.rand(_IMAGES)


def _smooth_network() -> tuple[nn.Module, Tensor]:
    """With no kink, coarse rounding moves its gradients only a little."""
    return _network(nn.SiLU())


def _moved(model: nn.Module, x: Tensor, device: torch.device) -> tuple[nn.Module, Tensor]:
    """A copy as stages run it. On the CPU too it differs from the original, by its layout."""
    return copy.deepcopy(model).to(device).to(memory_format=torch.channels_last), x.to(device)


def _results(model: nn.Module, x: Tensor) -> Results:
    x = x.detach().requires_grad_()
    output = model(x).float()
    weights = [parameter for parameter in model.parameters() if parameter.requires_grad]
    of_x, *of_weights = torch.autograd.grad(output.square().sum(), [x, *weights], materialize_grads=True)
    return {"outputs": output, "input gradients": of_x, "weight gradients": _joined(*of_weights)}


def _joined(*tensors: Tensor) -> Tensor:
    return torch.cat([tensor.flatten() for tensor in tensors])


def _agreement(found: Results, expected: Results, tolerance: float = _TOLERANCE) -> str:
    gap, part = max((relative_gap(found[part], value), part) for part, value in expected.items())
    if gap > tolerance:
        raise _MismatchError(f"its {part} are {gap:.0%} off the CPU's")
    return f"largest gap {gap:.0e}"
