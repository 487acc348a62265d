"""The contract of an op."""

from functools import partial
from itertools import product

import torch
from torch import Tensor, nn

from robustbench_nas.ops.basic import Zero
from robustbench_nas.ops.strided import make_safe_for_channels_last
from robustbench_nas.testing.faults import Cases, Factory, require


def cases(factory: Factory) -> Cases:
    for (channels, height, width), stride in product([(4, 8, 8), (6, 7, 5)], (1, 2)):
        case = f"{channels} channels, stride {stride} and an input of {height}x{width}"
        for check in (_trains, _evaluates):
            yield case, partial(_run, check, factory, (3, channels, height, width), stride)


def _run(check: Factory, factory: Factory, shape: tuple[int, ...], stride: int) -> None:
    first, second = (factory(shape[1], stride) for _ in range(2))
    require(isinstance(first, nn.Module), f"it gave a {type(first).__name__}, not a torch.nn.Module")
    make_safe_for_channels_last(nn.Sequential(first, second))
    check(first, second, torch.randn(shape).contiguous(memory_format=torch.channels_last), stride)


def _trains(op: nn.Module, _: nn.Module, x: Tensor, stride: int) -> None:
    given = x.requires_grad_().clone()
    output = op.train()(given)
    wanted = (*x.shape[:2], -(-x.shape[2] // stride), -(-x.shape[3] // stride))
    require(output.shape == wanted, f"its output has the shape {tuple(output.shape)}, not {wanted}")
    require(torch.equal(given, x), "it writes to its input, which other edges read too; drop inplace=True")
    require(output.isfinite().all(), "its output is not finite")
    require(output.requires_grad, "its output has no gradient")
    (output * torch.randn_like(output)).sum().backward()
    require(
        isinstance(op, Zero) or (x.grad is not None and x.grad.any()),
        "no gradient reaches its input, which would blind attacks",
    )
    require(x.grad is not None and x.grad.isfinite().all(), "the gradient of its input is not finite")
    for name, weight in op.named_parameters():
        require(weight.grad is not None or not weight.requires_grad, f"its weight {name} gets no gradient")


@torch.no_grad()
def _evaluates(op: nn.Module, reloaded: nn.Module, x: Tensor, _: int) -> None:
    op.train()(x.clone())
    output = op.eval()(x.clone())
    require(torch.equal(op(x.clone()), output), "it is random in eval mode")
    require(
        torch.allclose(op(x[:1].clone()), output[:1], atol=1e-4),
        "in eval mode an image's output depends on the others in its batch",
    )
    reloaded.load_state_dict(op.state_dict())
    require(
        torch.allclose(reloaded.eval()(x.clone()), output, atol=1e-6),
        "a saved copy computes something else; keep every tensor in a parameter or a buffer",
    )
