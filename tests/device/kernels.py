"""The simulated device as kernels see it, in backward passes too: its rules, its counts and its faults."""

from functools import cache

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.device.state import HOST, DeviceGenerator, first_device, home, settle, tensors_in

_ONLY_ALLOCATE = ("empty", "new_empty", "resize_", "set_", "_unsafe_view", "lift_fresh", "_local_scalar")
_INDEXING = ("index", "index_put", "index_put_", "_index_put_impl_")
# These check an error code on the host.
_SOLVERS = ("_linalg_svd", "_linalg_eigh", "_linalg_check_errors")


class Kernels(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunction():
            if kernel.is_view:
                return kernel(*args, **(kwargs or {}))
            return self._launch(kernel, args, kwargs or {})

    def _launch(self, kernel, args, kwargs):
        device, (name, draws, reads) = self.device, _traits(kernel)
        inputs = tensors_in(*args, *kwargs.values())
        place = device.destination or (self._common_place(name, inputs) if inputs else device.beside)
        generator = kwargs.get("generator") if draws else None
        if generator is not None and (owner := device.home_of_generator(generator)).type != place.type:
            raise RuntimeError(
                f"Expected a '{place.type}' device type for generator but found '{owner.type}'"
            )
        if place == HOST:
            if draws:
                device.count(device.host_draws)
            return kernel(*args, **kwargs)

        if draws and generator is None:
            result = _drawing_from(device.generators[place.index], kernel, args, kwargs)
        else:
            result = kernel(*args, **kwargs)
        for fault in device.faults:
            if (wrong := fault(name, args, result)) is not None:
                result = wrong
        for output in tensors_in(result):
            if place.type == "mps" and output.dtype == torch.float64:
                raise TypeError("Cannot convert a MPS Tensor to float64 dtype.")
            if not output.is_meta:
                settle(output, place)
        if device.capturing:
            device.capturing.record(kernel, args, kwargs, result, place)
        device.used.add(place)
        if not name.startswith(_ONLY_ALLOCATE):
            device.launches[name] += 1
        if _waits(name, args, reads):
            device.count(device.waits)
        return result

    def _common_place(self, name, inputs):
        if name == "copy_":
            target, source = inputs
            if source.dim() or home(source) != HOST:
                self.device.count_transfer(home(source), home(target))
            return home(target)
        place = first_device(inputs)
        for position, tensor in enumerate(inputs):
            if (found := home(tensor)) == place:
                continue
            written = position == 0 and name.endswith("_")
            if found == HOST and not written and (tensor.dim() == 0 or tensor.numel() == 0):
                continue  # A number on the host goes along as an argument of the kernel.
            if found == HOST and position and name in _INDEXING and not tensor.is_floating_point():
                self.device.count_transfer(HOST, place)
                continue
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{place} and {found}! (in {name})"
            )
        return place


@cache
def _traits(kernel):
    """Its name, whether it draws random numbers, and whether the host must read what it finds."""
    name, tags = kernel.overloadpacket.__name__, set(kernel.tags)
    draws = torch.Tag.nondeterministic_seeded in tags and "attention" not in name
    reads = name in _SOLVERS or bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
    return name, draws, reads


def _waits(name, args, reads):
    """Whether the host needs a value from the device before it can go on."""
    if name in _INDEXING:
        masked = any(index.dtype == torch.bool and home(index) != HOST for index in tensors_in(args[1]))
        return masked and (name == "index" or args[2].dim() > 0)
    return reads


def _drawing_from(generator: DeviceGenerator, kernel, args, kwargs):
    """Not every random kernel takes a generator, so the host's lends its place to the device's."""
    host = torch.default_generator
    kept = host.get_state()
    host.set_state(generator.get_state())
    try:
        return kernel(*args, **kwargs)
    finally:
        generator.set_state(host.get_state())
        host.set_state(kept)
