"""What a network costs, and finding the widest one within a cap."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.models.classifier import as_classifier, batch_size_for
from robustbench_nas.runtime.batches import filled
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.torch_internals import Dispatching


def count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


def count_multiply_adds(model: nn.Module, shape: tuple[int, ...]) -> int:
    """Those of convolutions and matrix products, for one image. It leaves `model` in eval mode."""
    from torch.utils.flop_counter import FlopCounterMode

    # Meta tensors have shapes and no values, so a network of any size takes no time.
    tensors = {name: value.to("meta") for name, value in (*model.named_parameters(), *model.named_buffers())}
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        torch.func.functional_call(model.eval(), tensors, torch.zeros(2, *shape, device="meta"))
    return counter.get_total_flops() // 4


def watched_multiply_adds(model: nn.Module, image: Tensor, classes: int) -> int | None:
    """The same for any classifier, whose code may need values. `image` is a batch of one, on the CPU."""
    operations = list[int]()

    def watch(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = function(*args, **kwargs)
        operations.append(operations_of(function, args, kwargs, result))
        return result

    # A model that fails here fails in its evaluation too, which can say why.
    with (
        suppress(Exception),
        seeded_globals(0),
        as_classifier(model, image, classes, largest_batch=1) as call,
    ):
        x = filled(image, batch_size_for(call, 2)).clone().requires_grad_()
        # Fused attention would hide its products.
        with torch.enable_grad(), sdpa_kernel(SDPBackend.MATH), Dispatching(watch):
            call(x)
        return sum(operations) // (2 * len(x)) or None
    return None


def operations_of(function: Any, args: Any, kwargs: dict[str, Any], result: Any) -> int:
    """Returns the multiplications and additions of one ATen call."""
    from torch.utils.flop_counter import flop_registry  # It takes a while to import.

    formula = flop_registry.get(function.overloadpacket)
    return formula(*args, **kwargs, out_val=result) if formula else 0


def image_shape(info: DataInfo) -> tuple[int, int, int]:
    return info.channels, info.height, info.width


def widest(load: Callable[[int], float], most: int) -> int:
    """The largest width up to `most` whose `load`, its cost over the cap, is at most 1; or else 0."""
    fits, too_wide, width = 0, most + 1, min(16, most)
    while too_wide - fits > 1:
        fraction = load(width)
        fits, too_wide = (width, too_wide) if fraction <= 1 else (fits, width)
        # Costs grow about with the square of the width, so this guess soon lands beside the answer.
        width = min(max(round(width / fraction**0.5), fits + 1), too_wide - 1)
    return fits
