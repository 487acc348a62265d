import pytest
import torch
from torch import nn

import robustbench_nas as rb
from benchmarks.speed.plain_networks import PlainNetwork
from benchmarks.speed.plain_ops import copy_weights
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.genotype import Cell, Edge, Genotype, GenotypeNetwork, NetworkSize
from robustbench_nas.data.built_in.digits import Digits
from robustbench_nas.data.built_in.downloads import CIFAR10, MNIST
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.models.building import build_model, resolve_model
from robustbench_nas.models.cells.network import CellNetwork
from robustbench_nas.models.cost import count_parameters
from robustbench_nas.models.zoo.published import SIX_CELLS
from tests.models.helpers import built, disturbed, register

NARROW = [
    "abanditnas-6:channels=2",
    "abanditnas-6-larger:channels=2,stem_stride=2",
    "abanditnas-10:channels=2",
    "lenet:width=0.1",
    "resnet:width=0.25",
    "wide-resnet:width=0.02",
    "vgg16:width=0.05",
    "resnet18:width=0.05",
]
ODD = CIFAR10.info.model_copy(update={"height": 11, "width": 5, "classes": 3})


@pytest.mark.parametrize(
    ("name", "dataset", "parameters"),
    [
        ("abanditnas-6", "cifar10", 2_891_674),
        ("abanditnas-6-larger", "cifar10", 12_467_110),
        ("abanditnas-10", "cifar10", 5_187_898),
        ("lenet", "mnist", 3_274_634),
        ("resnet", "cifar10", 464_154),
        pytest.param("wide-resnet", "cifar10", 45_901_914, marks=pytest.mark.slow),
        ("resnet18", "cifar10", 11_173_962),
    ],
)
def test_published_sizes_with_no_data_on_disk(name, dataset, parameters, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert count_parameters(rb.create_model(name, dataset=dataset)) == parameters
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", NARROW)
@pytest.mark.parametrize(
    "info", [Digits.info, MNIST.info, CIFAR10.info, ODD], ids=lambda info: str(info.height)
)
def test_every_network_takes_every_size(name, info):
    model = built(name, info)
    x = torch.rand(2, info.channels, info.height, info.width, requires_grad=True)
    logits = model(x)
    assert logits.shape == (2, info.classes)
    # Unlike `backward`, `grad` hands over the gradient in whatever layout it has.
    gradient, *_ = torch.autograd.grad(logits.square().sum(), [x, *model.parameters()])
    assert gradient.is_contiguous()
    assert gradient.any()


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_the_published_network_equals_its_plain_form(training, device):
    ours = disturbed(built("abanditnas-6:channels=4", MNIST.info))
    plain = PlainNetwork(SIX_CELLS, 4, MNIST.info)
    copy_weights(ours, plain)
    x = torch.rand(3, 1, 28, 28, dtype=torch.float64, device=device, requires_grad=True)
    results = []
    for model in (ours, plain):
        logits = model.to(device, torch.float64).train(training)(x)
        results.append([logits, *torch.autograd.grad(logits.tanh().sum(), [x, *model.parameters()])])
    torch.testing.assert_close(*results)


def test_the_seed_alone_decides_the_weights():
    state = torch.get_rng_state()
    first, again, other = (built("lenet:width=0.1", seed=seed).model[0].weight for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_new_model_is_in_train_mode_with_untouched_statistics():
    model = built("resnet18:width=0.05")
    assert all(module.training for module in model.modules())
    assert not any(value.any() for name, value in model.named_buffers() if name.endswith("running_mean"))


def test_an_inactive_edge_is_skipped():
    spare = nn.Conv2d(2, 2, 1)
    size = NetworkSize(channels=2)
    network = CellNetwork(Digits.info, size, [False], lambda *_: [[(0, nn.Identity()), (0, spare)]])
    for active in (False, True):
        spare.active = active
        network(torch.rand(2, 1, 8, 8)).sum().backward()
        assert (spare.weight.grad is not None) == active


def ignores_stride(channels, stride):
    return nn.Tanh()


def test_an_op_of_the_wrong_shape_is_named(monkeypatch):
    register(monkeypatch, "ops", "mine", ignores_stride)
    genotype = Genotype(cells=(Cell(reduction=True, nodes=((Edge(op="mine", source=0),),)),))
    model = build_model(GenotypeNetwork(genotype=genotype, size=NetworkSize()), Digits.info, seed=0)
    with pytest.raises(PluginError, match=r"stride 2.*Tanh"):
        model(torch.rand(2, 1, 8, 8))


class Flattening(nn.Module):
    def __init__(self, info, *, view: bool = False):
        super().__init__()
        self.view, self.conv, self.linear = view, nn.Conv2d(3, 2, 3), nn.Linear(2 * 30 * 30, info.classes)

    def forward(self, x):
        x = self.conv(x)
        return self.linear(x.view(len(x), -1) if self.view else x.flatten(1))


@pytest.mark.parametrize("view", [False, True])
def test_a_plugin_is_made_channels_last_unless_that_breaks_it(monkeypatch, view):
    register(monkeypatch, "models", "mine", Flattening)
    model = built(f"mine:view={view}", CIFAR10.info)
    assert model.model.conv.weight.is_contiguous() == view
    assert model(torch.rand(2, 3, 32, 32)).shape == (2, 10)


def test_a_genotype_file_is_built_at_the_given_size(tmp_path):
    (tmp_path / "found.json").write_text(SIX_CELLS.model_dump_json())
    architecture = resolve_model("found.json", NetworkSize(channels=2, cells=8), tmp_path)
    assert len(build_model(architecture, Digits.info, seed=0).model.cells) == 8


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("abanditnas6", "abanditnas-6"),
        ("lenet:width=0", "width"),
        ("timm:resnet81", "Did you mean 'resnet"),
        ("timm:resnet18.a1_in1", r"resnet18\.a1_in1k"),
        ("timm:local-dir:somewhere", "no model"),
        ("timm:resnet10t:pretrained", "no model"),
        ("gone.py:make", "Cannot read"),
        ("net.py", "net.py:make_model"),
    ],
)
def test_a_wrong_name_gets_its_hint(name, message):
    with pytest.raises(rb.InputError, match=message):
        rb.create_model(name, dataset="digits")


@pytest.mark.parametrize(
    ("name", "resized"), [("test_resnet", False), ("test_vit", True), ("test_convnext", True)]
)
def test_timm_enlarges_small_images_only_where_it_must(name, resized):
    model, seen = rb.create_model(f"timm:{name}", dataset="digits"), []
    model.model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].shape[-1]))
    assert model(torch.rand(2, 1, 8, 8)).shape == (2, 10)
    assert (seen[0] > 8) == resized


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["vgg16:width=0.125", "resnet18:width=0.125", "wide-resnet:width=0.05", "abanditnas-6:channels=4"]
)
def test_narrow_networks_learn_digits(name):
    digits = open_dataset(resolve_dataset("digits"), None)
    model, train, test = built(name), digits.load("train"), digits.load("test")
    optimizer = torch.optim.Adam(model.parameters())
    batches = [rows for _ in range(5) for rows in torch.arange(len(train)).split(50)]
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=len(batches))
    for rows in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train.batch(rows, "cpu")), train.labels[rows]).backward()
        optimizer.step()
        schedule.step()
    correct = model.eval()(test.batch(torch.arange(len(test)), "cpu")).argmax(1) == test.labels
    assert correct.float().mean() > 0.9
