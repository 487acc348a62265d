"""Networks that we put into channels-last layout avoid the known faults by themselves, with no self-check."""

import copy
import io

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from robustbench_nas.core.records import Environment, Record, pooling_fault_warning
from robustbench_nas.core.results import ModelResult
from robustbench_nas.ops.building import build_op
from robustbench_nas.runtime.contiguous import avoid_known_faults
from tests.device.faults import padded_pooling
from tests.device.simulated import simulated
from tests.models.helpers import built, disturbed, register


class FunctionalPool(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, 3, stride=1, padding=(1, 1))


def pool_op(channels, stride, *, functional: bool = False):
    return FunctionalPool() if functional else nn.AvgPool2d(3, 1, 1)


def pooling_model(info, *, functional: bool = False):
    layers = nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), pool_op(4, 1, functional=functional), nn.Conv2d(4, 10, 6)
    return nn.Sequential(*layers, nn.Flatten())


def gradients(model, x):
    x = x.clone().requires_grad_()
    return [g.cpu() for g in torch.autograd.grad(model(x).sin().sum(), [x, *model.parameters()])]


def assert_like_the_cpu(model, x, kind):
    expected = gradients(model, x)
    with simulated(kind, faults=[padded_pooling]):
        found = gradients(copy.deepcopy(model).to(kind), x.to(kind))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)


@pytest.fixture(autouse=True)
def plugins(monkeypatch):
    torch.manual_seed(0)
    register(monkeypatch, "ops", "mine", pool_op)
    register(monkeypatch, "models", "mine", pooling_model)


@pytest.mark.parametrize(
    ("name", "stride"), [("avg3", 1), ("avg3", 2), ("mine", 1), ("mine:functional=true", 1)]
)
def test_ops_have_the_cpus_gradients(name, stride):
    x = torch.randn(2, 4, 8, 8).contiguous(memory_format=torch.channels_last)
    assert_like_the_cpu(build_op(name, 4, stride), x, "cuda")


@pytest.mark.parametrize("kind", ["cuda", "mps"])
@pytest.mark.parametrize("name", ["abanditnas-6:channels=4", "mine", "mine:functional=true"])
def test_networks_have_the_cpus_gradients(name, kind):
    assert_like_the_cpu(disturbed(built(name)).eval(), torch.rand(2, 1, 8, 8), kind)


def test_a_guarded_network_can_be_saved_whole_and_cleans_up_after_an_error():
    model = built("mine")
    torch.save(model, io.BytesIO())
    with simulated():
        modes = torch._C._len_torch_function_stack()
        with pytest.raises(RuntimeError, match="Kernel size"):
            model.cuda()(torch.rand(2, 1, 4, 4).cuda())
        assert torch._C._len_torch_function_stack() == modes


@pytest.mark.slow
def test_a_guarded_network_compiles(monkeypatch):
    # The compiler steps aside on the simulated device. The meta device is a real one that any machine has.
    monkeypatch.setattr("robustbench_nas.runtime.contiguous.KNOWN_FAULTS", {"meta": (F.avg_pool2d,)})
    pool = FunctionalPool()
    avoid_known_faults(pool, ["meta"])
    x = torch.rand(2, 4, 8, 8, device="meta").contiguous(memory_format=torch.channels_last)
    assert torch.compile(nn.Sequential(nn.ReLU(), pool), backend="eager")(x).is_contiguous()
    assert torch._C._len_torch_function_stack() == 0


@pytest.mark.parametrize(
    ("stored", "device", "version", "warned"),
    [
        (1, "cuda", "2.11.0+cu128", True),
        (1, "cuda", "2.14.0", False),
        (1, "cpu", "2.11.0", False),
        (2, "cuda", "2.11.0", False),
    ],
)
def test_stored_results_that_the_pooling_fault_may_have_touched_get_a_warning(
    stored, device, version, warned
):
    environment = Environment(device=device, hardware="", threads=1, versions={"torch": version})
    record = Record(
        format=stored, key="", result=ModelResult(parameters=1), seconds=0, environment=environment
    )
    assert ("2 stored stages" in (pooling_fault_warning([record, record]) or "")) == warned
