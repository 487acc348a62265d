"""The simulated device must refuse and count what a real one would, or tests on it prove nothing."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from tests.device.faults import padded_pooling
from tests.device.simulated import simulated


def test_tensors_keep_their_device_through_views_copies_and_gradients():
    with simulated(gpus=2):
        model = copy.deepcopy(nn.Linear(3, 2).to("cuda:1"))
        x = torch.ones(4, 3, requires_grad=True)
        model(x.to("cuda:1"))[:2].sum().backward()
        assert model.weight.grad.device == torch.device("cuda:1")
        assert x.grad.device == torch.device("cpu")


@pytest.mark.parametrize(
    ("kind", "mistake"),
    [
        ("cuda", lambda x: x + torch.ones(3)),
        ("cuda", lambda x: x + x.to("cuda:1")),
        ("cuda", lambda x: x.numpy()),
        ("cuda", lambda x: torch.ones(3)[x > 0]),
        ("cuda", lambda x: x.uniform_(generator=torch.Generator())),
        ("cuda", lambda x: torch.rand(3, generator=torch.Generator("cuda"))),
        ("mps", lambda x: x.double()),
        ("mps", lambda x: x.long().scatter_reduce(0, x.long(), x.long(), "amax")),
    ],
)
def test_it_refuses_what_a_real_device_does(kind, mistake):
    with simulated(kind, gpus=2):
        x = torch.ones(3, device=kind)
        with pytest.raises((RuntimeError, TypeError), match=r"device|MPS"):
            mistake(x)


def test_it_counts_copies_waits_draws_and_launches():
    with simulated() as device:
        x = torch.rand(3).cuda() + torch.tensor([1.0], device="cuda")
        x[x > 0].sum().item()
        x.tolist()
        assert [count.total() for count in (device.copies, device.waits, device.host_draws)] == [2, 3, 1]
        assert device.launches["add"] == 1


def test_it_has_random_streams_of_its_own():
    with simulated() as device, torch.random.fork_rng([0]):
        torch.manual_seed(1)
        first = torch.rand(3, device="cuda")
        assert not device.host_draws
        assert not torch.equal(first.cpu(), torch.rand(3))
        again = torch.rand(3, device="cuda", generator=torch.Generator("cuda").manual_seed(1))
        assert torch.equal(first, again)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_the_pooling_fault_needs_channels_last(layout):
    def gradient(x):
        return torch.autograd.grad(F.avg_pool2d(x.requires_grad_(), 3, 1, 1).square().sum(), x)[0].cpu()

    x = torch.rand(2, 3, 5, 5).contiguous(memory_format=layout)
    with simulated(faults=[padded_pooling]):
        assert torch.equal(gradient(x.cuda()), gradient(x)) == (layout == torch.contiguous_format)
