"""CUDA graphs on the simulated device. A replay runs the captured kernels on their memory, and no Python."""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import torch
from torch.utils._pytree import tree_map_only

from tests.device.state import HOST, home, tensors_in


class Graph:
    def __init__(self, device):
        self._device, self._kernels = device, []

    def record(self, kernel, args, kwargs, result, place):
        def fixed(tensor):
            """A number on the host is an argument of the kernel, so the graph keeps its value."""
            return tensor.clone() if home(tensor) == HOST else tensor.detach()

        if torch.Tag.inplace_view not in kernel.tags:
            self._kernels.append((kernel, *tree_map_only(torch.Tensor, fixed, (args, kwargs, result)), place))

    @torch.no_grad()
    def replay(self):
        device, launches = self._device, self._device.launches.copy()
        with torch._C.DisableTorchFunction():
            for kernel, args, kwargs, captured, place in self._kernels:
                result = device.call(kernel, args, kwargs, destination=place)
                for memory, value in zip(tensors_in(captured), tensors_in(result), strict=True):
                    if memory.data_ptr() != value.data_ptr():
                        memory.copy_(value)
        device.launches.clear()
        device.launches.update(launches + type(launches)(graph=1))


def graph_functions(device):
    """Those of `torch.cuda`."""

    @contextmanager
    def capture(graph, **_):
        device.capturing = graph
        try:
            yield
        finally:
            device.capturing = None

    def stream(*_):
        return SimpleNamespace(wait_stream=lambda _: None)

    return {
        "CUDAGraph": lambda: Graph(device),
        "graph": capture,
        "Stream": stream,
        "current_stream": stream,
        "stream": lambda _: nullcontext(),
        "is_current_stream_capturing": lambda: bool(device.capturing),
        "get_sync_debug_mode": lambda: device.warns_of_waits,
        "set_sync_debug_mode": lambda mode: setattr(device, "warns_of_waits", bool(mode)),
    }
