"""A simulated GPU, for machines that have none.

Its tensors are CPU tensors that say they are on `cuda:N` or `mps:0`. They compute real values and obey a
device's rules: no mixing of devices, no generator of another device, no `.numpy()`, no float64 on MPS.

    with simulated("cuda", gpus=2, faults=[padded_pooling]) as device:
        ...
        assert not device.waits

    python -m tests.device.simulated cuda bench --grid GRID --device cuda --workers 1

It lives in one thread of one process, and says nothing about speed or about a real GPU's kernels.
`torch.compile` computes nothing on it: the compiler steps aside, and the network runs as written.
"""

import sys
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch

from tests.device.calls import Calls
from tests.device.faults import mps_failures, padded_pooling
from tests.device.graphs import graph_functions
from tests.device.kernels import Kernels
from tests.device.state import HOST, HostGenerator, SimulatedDevice, first_device, tensors_in

_MEMORY = 80 * 2**30


@contextmanager
def simulated(kind="cuda", gpus=1, faults=()):
    """See `faults.py` for what can be planted. MPS always has its known failures."""
    device = SimulatedDevice(kind, gpus, [*faults, *([mps_failures] if kind == "mps" else [])])
    replacements = [(getattr(torch, kind), *item) for item in _device_module(device).items()]
    with ExitStack() as stack:
        # This imports the compiler, which must see torch's real functions.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for owner, name, replacement in (*replacements, *_rest_of_torch(device)):
            if hasattr(owner, name):
                stack.enter_context(patch.object(owner, name, replacement))
        stack.enter_context(Calls(device))
        stack.enter_context(Kernels(device))
        yield device


def _device_module(device):
    """The functions of `torch.cuda` or `torch.mps`."""

    def generator(name=None):
        return device.generators[device.resolve(name).index]

    def set_device(name):
        device.current = device.resolve(name).index

    @contextmanager
    def selected(name):
        before = device.current
        set_device(name)
        try:
            yield
        finally:
            device.current = before

    return {
        "is_available": lambda: True,
        "device_count": lambda: device.gpus,
        "current_device": lambda: device.current,
        "set_device": set_device,
        "device": selected,
        "synchronize": lambda name=None: device.count(device.waits),
        "manual_seed": lambda seed: generator().manual_seed(seed),
        "manual_seed_all": lambda seed: [each.manual_seed(seed) for each in device.generators],
        "get_rng_state": lambda name=None: generator(name).get_state(),
        "set_rng_state": lambda state, name=None: generator(name).set_state(state),
        "get_device_name": lambda name=None: f"Simulated GPU {device.resolve(name).index}",
        "get_device_capability": lambda name=None: (9, 0),
        "get_device_properties": lambda name=None: SimpleNamespace(total_memory=_MEMORY, major=9, minor=0),
        "mem_get_info": lambda name=None: (_MEMORY, _MEMORY),
        "current_allocated_memory": lambda: 0,
        "recommended_max_memory": lambda: _MEMORY,
        "empty_cache": lambda: device.launches.update(["empty_cache"]),
        "is_bf16_supported": lambda including_emulation=True: True,
    } | graph_functions(device)


def _rest_of_torch(device):
    group, start_autocast = torch._C._group_tensors_by_device_and_dtype, torch.autocast.__init__

    def grouped(lists, with_indices=False):
        place = first_device(tensors_in(lists[0]))
        return {(place, dtype): found for (_, dtype), found in group(lists, with_indices).items()}

    def autocast_on_host(self, device_type, dtype=None, *args, **kwargs):
        start_autocast(self, "cpu" if device_type == device.kind else device_type, dtype, *args, **kwargs)

    class AnyGenerator(type(HostGenerator)):
        def __instancecheck__(cls, instance):
            return isinstance(instance, HostGenerator)

    class Generator(HostGenerator, metaclass=AnyGenerator):
        def __new__(cls, *args, **kwargs):
            if cls is not Generator:  # This is a subclass whose module was imported during the simulation.
                return HostGenerator.__new__(cls)
            place = device.resolve(args[0] if args else kwargs.get("device", HOST))
            return HostGenerator() if place == HOST else device.generator(place)

    return [
        (torch, "Generator", Generator),
        (torch.autocast, "__init__", autocast_on_host),
        (torch.backends.mps, "is_available", lambda: device.kind == "mps"),
        (torch._C, "_group_tensors_by_device_and_dtype", grouped),
        (torch.accelerator, "current_accelerator", lambda check_available=False: None),
        (torch.serialization, "location_tag", lambda storage: str(getattr(storage, "home", HOST))),
    ]


if __name__ == "__main__":
    import timm  # noqa: F401  Like torch._dynamo, it looks at the machine on import.

    from robustbench_nas.cli.main import main

    with simulated(sys.argv.pop(1), faults=[padded_pooling]):
        main()
