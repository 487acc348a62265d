"""Knowing how much memory a pass needs, and knowing when it has run out."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

# Only torch's own allocator has an exception for this. cuDNN finds no engine if none has room to work.
_MESSAGES = (
    "out of memory",
    "can't allocate memory",
    "not enough memory",
    "unable to find an engine",
    "unable to find a valid cudnn algorithm",
    "_status_alloc_failed",
    "_allocation_failed",
)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(
        message in str(error).lower() for message in _MESSAGES
    )


def free_bytes(device: torch.device) -> int:
    """The free memory of a GPU, with what this process holds and does not use."""
    if device.type == "mps":
        # All other programs use the same memory, and the machine swaps before MPS raises an error.
        return torch.mps.recommended_max_memory() // 2 - torch.mps.current_allocated_memory()
    unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + unused


def kept_bytes(call: Callable[[Tensor], object], x: Tensor, weights: Iterable[Tensor]) -> float:
    """What `call` keeps of each image for its backward pass. It works on meta tensors too."""
    kept = set[torch.UntypedStorage]()

    def keep(tensor: Tensor) -> Tensor:
        kept.add(tensor.untyped_storage())
        return tensor.detach()

    with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        call(x.detach().requires_grad_())
    return sum(memory.nbytes() for memory in kept - {weight.untyped_storage() for weight in weights}) / len(x)
