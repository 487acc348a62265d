"""A device proves itself: before it is trusted with a network, it must compute what the CPU does."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import DeviceError
from robustbench_nas.core.records import SelfCheck
from robustbench_nas.runtime.call_check import CallCheck, relative_gap
from robustbench_nas.runtime.contiguous import KNOWN_FAULTS, ContiguousInputs, no_guard_left_on
from robustbench_nas.runtime.devices import selected
from robustbench_nas.runtime.precision import full_precision
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.torch_internals import leaves_of

_IMAGES = 4
# Through a whole network, rounding can tip a ReLU or a max pool, which moves the gradient by a visible step.
_WHOLE_TOLERANCE = 0.1
_NUDGE, _NUDGES, _NUDGE_MARGIN = 1e-5, 8, 3

_collected: ContextVar[list[SelfCheck]] = ContextVar("self_checks")


@contextmanager
def collected_self_checks() -> Iterator[list[SelfCheck]]:
    """A list that gains the outcome of each self-check in the block."""
    token = _collected.set([])
    try:
        yield _collected.get()
    finally:
        _collected.reset(token)


@contextmanager
def proven(model: nn.Module, x: Tensor, device: torch.device, training: bool = False) -> Iterator[None]:
    """Check `model`, which is on `device`, against the CPU on the first few images of `x`.

    Calls that are wrong only in the channels-last layout get the default one until the block ends. Any
    other fault raises DeviceError. The model and the global generators are left as they were.
    """
    if device.type == "cpu":
        yield
        return
    with no_guard_left_on(), ExitStack() as block:
        block.enter_context(selected(device))
        if device.type == "mps":  # Its known faults can abort the process, so they must not even be tried.
            block.enter_context(ContiguousInputs(KNOWN_FAULTS["mps"]))
        with (
            full_precision(device),
            seeded_globals(0, device),
            torch.compiler.set_stance("force_eager"),  # A compiled model would hide its calls.
            _left_untouched(model),
        ):
            x = x[:_IMAGES].detach().to(device).clone()
            calls = _checked_calls(model, x, training)
            if faults := calls.wrong:
                block.enter_context(ContiguousInputs({call.function for call in faults}))
                calls = _checked_calls(model, x, training)
            if calls.wrong:
                raise _untrusted(device, calls.wrong[0].description)
            gaps = _whole_network_gaps(model, x, training) if calls.repeatable else {}
        _collected.get([]).append(SelfCheck(gaps=gaps, avoided=tuple(call.description for call in faults)))
        yield


def _checked_calls(model: nn.Module, x: Tensor, training: bool) -> CallCheck:
    try:
        return CallCheck(_private(model, training), x, weights=training)
    except RuntimeError as error:
        if "device" in str(error) and (stray := _tensor_left_behind(model)):
            raise DeviceError(
                f"The model fails on {x.device}: its tensor {stray!r} is a plain attribute, which stays on "
                "the CPU when the model moves. Store it with `self.register_buffer(name, tensor, "
                "persistent=False)`, or use the device cpu."
            ) from error
        raise


def _whole_network_gaps(model: nn.Module, x: Tensor, training: bool) -> dict[str, float]:
    """How far the logits and gradients are from a CPU copy's. Empty if the two cannot be compared.

    This finds what single calls don't show: faults in TorchScript, and in a hand-written backward pass.
    """
    # Flat backgrounds make ties in max pools, which each device may break in its own way.
    x = x + 0.01 * (torch.rand(x.shape).to(x) - x)
    try:
        twin = copy.deepcopy(model).cpu()
        if training:
            twin.train()
        with seeded_globals(0):
            state = torch.get_rng_state()
            expected = _results(twin, x.cpu(), training)
            if not torch.equal(state, torch.get_rng_state()):
                return {}  # Devices draw different random numbers.
    except Exception:
        return {}  # The model cannot be copied, or runs only on its device.
    with seeded_globals(0, x.device):
        found = _results(_private(model, training), x, training, must_differentiate=len(expected) > 1)
    gaps = {part: relative_gap(found[part], value) for part, value in expected.items()}
    suspects = [part for part, gap in gaps.items() if gap > _WHOLE_TOLERANCE]
    # Deep untrained networks magnify any rounding. The CPU shows by how much, when it is nudged.
    for _ in range(_NUDGES):
        if not suspects:
            break
        for parameter in twin.parameters():
            if parameter.is_floating_point():
                parameter.data.mul_(1 + _NUDGE * torch.randn(parameter.shape))
        nudged = _results(twin, x.cpu() + _NUDGE * torch.rand(x.shape), training)
        moved = {part: relative_gap(nudged[part], expected[part]) for part in suspects}
        suspects = [part for part in suspects if gaps[part] > _NUDGE_MARGIN * moved[part]]
    if suspects:
        part = suspects[0]
        raise _untrusted(x.device, f"the {part} of {type(model).__name__} are {gaps[part]:.0%} off the CPU's")
    return gaps


def _results(
    model: nn.Module, x: Tensor, weights: bool, must_differentiate: bool = False
) -> dict[str, Tensor]:
    """The logits, and the gradients if the model has any."""
    x = x.detach().requires_grad_()
    outputs = [leaf.flatten() for leaf in leaves_of(model(x.clone())) if isinstance(leaf, Tensor)]
    if not outputs:
        return {}
    logits = torch.cat(outputs).float()
    parameters = [parameter for parameter in model.parameters() if weights and parameter.requires_grad]
    direction = torch.randn(len(logits), generator=torch.Generator().manual_seed(0)).to(logits)
    try:
        of_x, *of_weights = torch.autograd.grad(logits, [x, *parameters], direction, materialize_grads=True)
    except RuntimeError:
        if must_differentiate:
            raise
        return {"logits": logits}
    results = {"logits": logits, "input gradients": of_x}
    if of_weights:
        results["weight gradients"] = torch.cat([gradient.flatten() for gradient in of_weights])
    return results


def _private(model: nn.Module, training: bool) -> nn.Module:
    """A copy where one can be made, so that not even a generator or a counter inside the model moves on."""
    with suppress(Exception):
        model = copy.deepcopy(model)
    return model.train() if training else model


@contextmanager
def _left_untouched(model: nn.Module) -> Iterator[None]:
    """Restores the modes and buffers of a model that had to run itself for want of a copy."""
    modes = [(module, module.training) for module in model.modules()]
    buffers = [(buffer, buffer.clone()) for buffer in model.buffers()]
    try:
        yield
    finally:
        for module, mode in modes:
            module.training = mode
        for buffer, kept in buffers:
            if not torch.equal(buffer, kept):
                buffer.data.copy_(kept)


def _tensor_left_behind(model: nn.Module) -> str | None:
    for prefix, module in model.named_modules():
        for name, value in vars(module).items():
            if any(isinstance(leaf, Tensor) and leaf.is_cpu and leaf.dim() for leaf in leaves_of(value)):
                return f"{prefix}.{name}".lstrip(".")
    return None


def _untrusted(device: torch.device, fault: str) -> DeviceError:
    return DeviceError(
        f"The device {device} cannot be trusted with this network: {fault}. Use the device cpu, or another "
        f"version of torch than {torch.__version__}. `rbnas doctor --device {device}` checks the rest."
    )
