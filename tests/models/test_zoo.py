from types import SimpleNamespace

import pytest
import torch
from torch import nn

import robustbench_nas as rb
from benchmarks.reference_models import CHECKPOINTS
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.data.built_in.downloads import CIFAR10, MNIST
from robustbench_nas.models.cost import count_parameters
from robustbench_nas.models.io.loading import open_model
from robustbench_nas.plugins import components
from tests.models.helpers import built


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("preact-resnet18", 11_172_170),
        ("wrn-28-10:activation=silu", 36_479_194),
        ("wrn-34-10", 46_160_474),
        ("wrn:depth=34,width=10", 46_160_474),
    ],
)
def test_published_sizes(name, parameters):
    with torch.device("meta"):
        network = components.create("models", components.resolve("models", name), CIFAR10.info)
    assert count_parameters(network) == parameters


@pytest.mark.parametrize("name", ["preact-resnet18:width=0.05", "wrn:depth=10,width=0.25"])
def test_the_activation_is_used_throughout_and_odd_sizes_fit(name):
    info = CIFAR10.info.model_copy(update={"height": 11, "width": 5, "classes": 3})
    model = built(f"{name},activation=silu", info).double().eval()
    assert {type(part) for part in model.modules()} & {nn.ReLU, nn.SiLU} == {nn.SiLU}
    x = torch.rand(1, 3, 11, 5, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(model, x, fast_mode=True)


def test_a_depth_that_makes_no_whole_blocks_is_refused():
    with pytest.raises(InputError, match=r"6n \+ 4"):
        rb.create_model("wrn:depth=30", dataset="cifar10")


def test_wongs_network_takes_plain_pixels():
    model, x = built("wong-mnist", MNIST.info), torch.rand(2, 1, 28, 28)
    assert torch.equal(model(x), model.model(x))


@pytest.mark.slow
def test_wongs_checkpoint_reaches_its_published_accuracy(data_dir):
    model = open_model(
        "wong-mnist",
        dataset=SimpleNamespace(info=MNIST.info),
        weights=data_dir / "checkpoints" / CHECKPOINTS["fast"],
        mean=None,
        std=None,
        size=NetworkSize(),
    )
    test = MNIST(data_dir).load("test")
    with torch.no_grad():
        assert (model(test.pixels / 255).argmax(1) == test.labels).sum() == 9850
