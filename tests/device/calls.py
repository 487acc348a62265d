"""The simulated device as Python code sees it: `.device`, `.to`, `device=` and `.numpy`."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from tests.device.state import HOST, first_device, home, tensors_in

_PROPERTIES = {
    Tensor.device.__get__: lambda place: place,
    Tensor.is_cpu.__get__: lambda place: place.type == "cpu",
    Tensor.is_cuda.__get__: lambda place: place.type == "cuda",
    Tensor.is_mps.__get__: lambda place: place.type == "mps",
    Tensor.get_device: lambda place: place.index,
}
_UNCONCERNED = {torch.device, torch._C._nn._parse_to, Tensor.dim, Tensor.size, Tensor.is_floating_point}
_CONVERSIONS = {Tensor.to, Tensor.cpu, Tensor.cuda, Tensor.type_as, torch.ops.aten.type_as.default}
_FROM_PYTHON_VALUES = {torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor}


class Calls(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func in _PROPERTIES:
            place = home(args[0])
            return func(*args) if place == HOST else _PROPERTIES[func](place)
        if func in _UNCONCERNED or getattr(func, "__name__", "") == "__get__":
            return func(*args, **kwargs)
        if func in _CONVERSIONS:
            return self._convert(func, *args, **kwargs)
        if func is Tensor.__deepcopy__:
            return self.device.call(func, args, kwargs, destination=home(args[0]))
        if func is Tensor.pin_memory:
            return args[0]
        kwargs.pop("pin_memory", None)

        place = first_device(tensors_in(*args, *kwargs.values()))
        if place != HOST and func in (Tensor.numpy, Tensor.__array__):
            raise TypeError(f"can't convert {place} device type tensor to numpy. Use Tensor.cpu() first.")
        if func is Tensor.tolist:
            self.device.count_transfer(place, HOST)
        destination = None
        if kwargs.get("device") is not None:
            destination = self.device.resolve(kwargs["device"])
            if destination.type == "meta":
                return func(*args, **kwargs)
            kwargs["device"] = HOST
        if func in _FROM_PYTHON_VALUES:
            return self._convert(Tensor.to, func(*args, **kwargs), destination or place)
        return self.device.call(func, args, kwargs, destination=destination, beside=place)

    def _convert(self, func, tensor, *args, copy=False, memory_format=torch.preserve_format, **kwargs):
        source, dtype = home(tensor), None
        if func is Tensor.cpu:
            target = HOST
        elif func is Tensor.cuda:
            target = self.device.resolve(args[0] if args else kwargs.get("device"))
        elif args and isinstance(args[0], Tensor):
            target, dtype = home(args[0]), args[0].dtype
        else:
            named, dtype, *_ = torch._C._nn._parse_to(*args, **kwargs)
            target = source if named is None else self.device.resolve(named)
        if target.type == "meta":
            return tensor.to(target, dtype)
        if source != target:
            tensor, copy = _Transfer.apply(tensor, self.device, target), False
        options = {"dtype": dtype or tensor.dtype, "copy": copy, "memory_format": memory_format}
        return self.device.call(tensor.to, (), options, destination=target)


class _Transfer(torch.autograd.Function):
    """A copy between devices, whose gradient travels back."""

    @staticmethod
    def forward(ctx, tensor, device, target):
        ctx.way_back = device, home(tensor)
        device.count_transfer(home(tensor), target)
        return device.call(tensor.clone, (), {}, destination=target)

    @staticmethod
    def backward(ctx, gradient):
        return _Transfer.apply(gradient, *ctx.way_back), None, None
