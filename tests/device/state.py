"""What a simulated device knows: which memory is its own, and what it has been asked to do."""

import sys
import warnings
from collections import Counter
from pathlib import Path
from weakref import WeakValueDictionary

import torch
from torch import Tensor

HOST = torch.device("cpu")
_SEQUENCES = (list, tuple)
HostGenerator = torch.Generator
_NOT_CALLERS = (
    str(Path(torch.__file__).parent),
    *(str(Path(__file__).with_name(f"{name}.py")) for name in ("state", "calls", "kernels")),
)


def home(tensor):
    """Where the tensor is said to be. The mark is on its storage, so that views and `.data` share it."""
    with torch._C.DisableTorchFunction():
        return HOST if tensor.is_sparse else getattr(tensor.untyped_storage(), "home", HOST)


def settle(tensor, device):
    tensor.untyped_storage().home = device


def tensors_in(*values):
    """torch's `tree_leaves` would take longer than most kernels here."""
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, _SEQUENCES):
            found += tensors_in(*value)
    return found


def first_device(tensors):
    for tensor in tensors:
        if (place := home(tensor)) is not HOST:
            return place
    return HOST


class DeviceGenerator(HostGenerator):
    """As on a real GPU, a seed gives other numbers than it does on the host."""

    device = HOST

    def manual_seed(self, seed):
        return super().manual_seed(seed ^ 0x5EED)

    def initial_seed(self):
        return super().initial_seed() ^ 0x5EED


class SimulatedDevice:
    """`copies`, `waits` and `host_draws` are counted by the line that caused them, `launches` by kernel."""

    def __init__(self, kind, gpus, faults):
        self.kind, self.gpus, self.faults = kind, gpus, list(faults)
        self.copies, self.waits, self.host_draws, self.launches = Counter(), Counter(), Counter(), Counter()
        self.current = 0
        self.used = set()
        self.capturing, self.warns_of_waits = None, False
        self._own_generators = WeakValueDictionary()
        self.generators = [self.generator(index) for index in range(gpus)]
        # The kernels only ever see the CPU, so the Python call above them says where results belong.
        self.destination, self.beside = None, HOST

    def reset(self):
        for counter in (self.copies, self.waits, self.host_draws, self.launches):
            counter.clear()

    def resolve(self, name=None):
        """The device with its index, from anything that torch takes for one."""
        device = torch.device(self.kind, name) if isinstance(name, int) else torch.device(name or self.kind)
        if device.type != self.kind:
            return HOST if device.type == "cpu" else device
        index = self.current if device.index is None else device.index
        if index >= self.gpus:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device(self.kind, index)

    def generator(self, name):
        generator = DeviceGenerator()
        generator.device = self.resolve(name)
        self._own_generators[generator._cdata] = generator
        return generator

    def home_of_generator(self, generator):
        """A kernel gets a new Python object for the generator, so only its address identifies it."""
        return self._own_generators.get(generator._cdata, generator).device

    def count(self, counter):
        if counter is not self.host_draws and self.capturing:
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")
        if counter is not self.host_draws and self.warns_of_waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=1)
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_NOT_CALLERS):
            frame = frame.f_back
        counter["/".join(Path(frame.f_code.co_filename).parts[-2:]) + f":{frame.f_lineno}"] += 1

    def count_transfer(self, source, target):
        if source != target:
            self.count(self.waits if target == HOST else self.copies)

    def call(self, function, args, kwargs, *, destination=None, beside=HOST):
        """Every result goes to `destination`. Without one, tensors made from nothing go `beside`."""
        before = self.destination, self.beside
        self.destination, self.beside = destination, beside
        try:
            return function(*args, **kwargs)
        finally:
            self.destination, self.beside = before
