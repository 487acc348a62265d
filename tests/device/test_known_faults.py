"""Networks that we put into channels-last layout avoid the known faults by themselves, with no self-check."""

import copy
import io
import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import _get_current_function_mode_stack as active_modes

from robustbench_nas.core.records import Environment, Record
from robustbench_nas.core.results import ModelResult
from robustbench_nas.evaluation.bpda.gaps import Reconnected
from robustbench_nas.ops.building import build_op
from robustbench_nas.runtime.contiguous import avoid_known_faults
from robustbench_nas.runtime.self_check import proven
from robustbench_nas.store.stage_folder import StageFolder
from tests.device.faults import padded_pooling
from tests.device.simulated import simulated
from tests.models.helpers import built, disturbed, register
from tests.training.helpers import stop

CUDA = torch.device("cuda")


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
        modes = active_modes()
        with pytest.raises(RuntimeError, match="Kernel size"):
            model.cuda()(torch.rand(2, 1, 4, 4).cuda())
        assert active_modes() == modes


class Stopping(FunctionalPool):
    """Calls `stop` inside its guard, before a layer of its own."""

    def __init__(self, stop):
        super().__init__()
        self.stop, self.layer = stop, nn.Conv2d(1, 1, 1)
        avoid_known_faults(self)

    def forward(self, x):
        self.stop()
        return super().forward(self.layer(x))


def test_ctrl_c_leaves_neither_a_guard_nor_an_attacks_mode_on():
    with simulated():
        modes, model, x = active_modes(), Stopping(lambda: None).cuda(), torch.rand(2, 1, 8, 8).cuda()
        with pytest.raises(KeyboardInterrupt), proven(model, x, CUDA), Reconnected():
            model.stop = lambda: stop(None)
            model(x)
        assert active_modes() == modes


def test_a_guard_that_was_never_entered_takes_no_other_mode_off():
    model = Stopping(lambda: None)
    model.register_forward_pre_hook(lambda *_: 1 / 0, prepend=True)
    with simulated():
        modes = active_modes()
        with pytest.raises(ZeroDivisionError):
            model.cuda()(torch.rand(2, 1, 8, 8).cuda())
        assert active_modes() == modes


@pytest.mark.slow
def test_a_guarded_network_compiles(monkeypatch):
    # The compiler steps aside on the simulated device. The meta device is a real one that any machine has.
    monkeypatch.setattr("robustbench_nas.runtime.contiguous.KNOWN_FAULTS", {"meta": (F.avg_pool2d,)})
    pool = FunctionalPool()
    avoid_known_faults(pool, ["meta"])
    x = torch.rand(2, 4, 8, 8, device="meta").contiguous(memory_format=torch.channels_last)
    assert torch.compile(nn.Sequential(nn.ReLU(), pool), backend="eager")(x).is_contiguous()
    assert not active_modes()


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
    tmp_path, stored, device, version, warned
):
    environment = Environment(device=device, hardware="", threads=1, versions={"torch": version})
    record = Record(key="", result=ModelResult(parameters=1), seconds=0, environment=environment)
    (tmp_path / "result.json").write_text(json.dumps(record.model_dump(mode="json") | {"format": stored}))
    codes = [warning.code for warning in StageFolder(tmp_path).record().result.warnings]
    assert codes == (["pooling-fault"] if warned else [])
