import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import timm
import torch
from torch import nn

import robustbench_nas as rb
from benchmarks import reference_models
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.data.built_in.digits import Digits
from robustbench_nas.data.built_in.downloads import CIFAR10
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.models.building import build_model, resolve_model
from robustbench_nas.models.io.files import save_model
from robustbench_nas.models.io.loading import open_model

X = torch.rand(3, 1, 8, 8, generator=torch.Generator().manual_seed(0))
SOURCE = """
import torch
from torch import nn
from torchvision.transforms import Normalize
from neighbour_of_net import PIXELS

print("building")

def make():
    return nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, 10))

def for_any(info):
    return nn.Sequential(nn.Flatten(), nn.Linear(info.height * info.width, info.classes))

def loaded():
    model = make()
    model.load_state_dict(torch.load("w.pt", weights_only=True))
    return model

def three_classes():
    return nn.Sequential(nn.Flatten(), nn.Linear(PIXELS, 3))

def broken():
    return 1 / 0

def with_transform():
    return nn.Sequential(Normalize([0.5], [0.25]), *loaded())

def with_notes():
    model = loaded()
    model.mean, model.std = (0.5,), (0.25,)
    return model

class Normalising(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor(0.5))
        self.register_buffer("std", torch.tensor(0.25))
        self.model = make()

    def forward(self, x):
        return self.model((x - self.mean) / self.std)
"""


@pytest.fixture(autouse=True)
def linear(tmp_path, monkeypatch):
    """A user's folder: code, and the weights of the model returned."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "net.py").write_text(SOURCE, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "neighbour_of_net.py").write_text("PIXELS = 64")
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, 10))
    torch.save(model.state_dict(), "w.pt")
    return model


def opened(text, weights=None, *, dataset=Digits, mean=None, std=None):
    return open_model(
        text, dataset=dataset, weights=weights and Path(weights), mean=mean, std=std, size=NetworkSize()
    )


def trained_by_rbnas(name):
    architecture = resolve_model(name, NetworkSize())
    model = build_model(architecture, Digits.info, seed=3).eval()
    save_model(Path("model.safetensors"), model, architecture, Digits.info)
    return model


@pytest.mark.parametrize(
    ("text", "weights"), [("net.py:make", "w.pt"), ("net.py:for_any", "w.pt"), ("net.py:loaded", None)]
)
def test_a_users_model_is_normalised_only_as_asked(linear, capsys, text, weights):
    assert torch.equal(opened(text, weights)(X), linear(X))
    model = opened(text, weights, mean=[0.5], std=0.25)
    assert torch.equal(model(X), linear((X - 0.5) / 0.25))
    assert not any(module.training for module in model.modules())
    assert capsys.readouterr().out == ""


def test_a_model_that_normalises_by_itself_is_not_normalised_twice(linear):
    state = {f"model.{name}": value for name, value in linear.state_dict().items()}
    torch.save(state | {"mean": torch.tensor(0.5), "std": torch.tensor(0.25)}, "own.pt")
    assert torch.equal(opened("net.py:Normalising", "own.pt")(X), linear((X - 0.5) / 0.25))
    with pytest.raises(InputError, match="already normalises"):
        opened("net.py:Normalising", "own.pt", mean=0.5, std=0.25)
    with pytest.raises(InputError, match="already normalises"):
        rb.evaluate(opened("net.py:Normalising", "own.pt"), X, torch.zeros(len(X)).long(), eps=0.1, std=0.25)
    with pytest.raises(InputError, match="already normalises"):
        opened("net.py:with_transform", mean=0.5, std=0.25)


def test_a_mean_that_the_model_holds_but_does_not_use_is_no_obstacle(linear):
    assert torch.equal(opened("net.py:with_notes", mean=0.5, std=0.25)(X), linear((X - 0.5) / 0.25))


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("lenet:width=0.1", ["model.safetensors"]),
        ("lenet:width=0.1", ["lenet:width=0.1", "model.safetensors"]),
        ("net.py:make", ["net.py:make", "model.safetensors"]),
    ],
)
def test_a_model_that_rbnas_trained_brings_its_normalisation(name, arguments):
    model = trained_by_rbnas(name)
    assert torch.equal(opened(*arguments)(X), model(X))
    with pytest.raises(InputError, match="already normalises"):
        opened(*arguments, mean=0.5)
    with pytest.raises(InputError, match=r"trained on digits.*3x32x32"):
        opened(*arguments, dataset=CIFAR10)


def test_weights_of_the_same_shapes_but_another_network_are_refused():
    trained_by_rbnas("abanditnas-6:channels=2,stem_stride=2")
    with pytest.raises(InputError, match="another network"):
        opened("abanditnas-6:channels=2", "model.safetensors")


def test_a_created_model_saved_with_torch_reopens(caplog):
    model = rb.create_model("lenet:width=0.1", dataset="digits", seed=4)
    torch.save(model.state_dict(), "whole.pt")
    assert torch.equal(opened("lenet:width=0.1", "whole.pt")(X), model(X))
    assert not caplog.text
    torch.save(model.model.state_dict(), "inner.pt")
    assert torch.equal(opened("lenet:width=0.1", "inner.pt")(X), model.model(X))
    assert "--mean and --std" in caplog.text


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        (["net.py:make"], {}, "random weights"),
        (["lenet:width=0.1"], {}, "random weights"),
        (["timm:resnet18"], {}, "1000 classes, but digits has 10"),
        (["w.pt"], {}, "file.py:factory --weights"),
        (["w.pt", "w.pt"], {}, "weights itself"),
        (["gone.pt"], {}, "No such file"),
        (["net.py:make", "gone.pt"], {}, "No such file"),
        (["net.py:mak", "w.pt"], {}, "Did you mean 'make'"),
        (["net.py:broken", "w.pt"], {}, "broken failed: ZeroDivisionError"),
        (["net.py:three_classes", "w.pt"], {}, "3 classes, not 10"),
        (["net.py:make", "w.pt"], {"dataset": CIFAR10}, "fails on images of 3x32x32"),
        (["net.py:make", "w.pt"], {"mean": [0.5] * 3}, "3 channels, but the images have 1"),
    ],
)
def test_what_would_give_a_wrong_number_is_refused(arguments, options, message):
    with pytest.raises(InputError, match=message):
        opened(*arguments, **options)


def test_a_changed_file_has_another_version():
    before = resolve_model("net.py:make", NetworkSize())
    Path("net.py").write_text(SOURCE + "# changed")
    assert resolve_model("net.py:make", NetworkSize()).version != before.version
    with pytest.raises(InputError, match="changed while"):
        build_model(before, Digits.info, seed=0)


def test_timm_defaults_to_pretrained_weights_and_their_normalisation(monkeypatch):
    published, asked = timm.create_model("test_resnet"), []
    monkeypatch.setattr(
        timm, "create_model", lambda name, pretrained, **_: asked.append(pretrained) or published
    )
    dataset = SimpleNamespace(info=CIFAR10.info.model_copy(update={"classes": 1000}))
    model = opened("timm:test_resnet", dataset=dataset)
    assert (asked, model.model) == ([True], published)
    assert model.mean.flatten().tolist() == pytest.approx(published.pretrained_cfg["mean"])
    replaced = opened("timm:test_resnet", dataset=dataset, mean=0.25, std=0.125)
    assert (replaced.model, replaced.mean.item()) == (published, 0.25)


@pytest.mark.slow
def test_a_published_checkpoint_reaches_its_published_accuracy(data_dir):
    cifar = open_dataset(resolve_dataset("cifar10"), data_dir)
    model = opened(
        f"{reference_models.__file__}:ResNet2B",
        data_dir / "checkpoints" / "abcrown_cifar10_resnet2b.pth",
        dataset=cifar,
        mean=reference_models.ResNet2B.mean,
        std=reference_models.ResNet2B.std,
    )
    test = cifar.load("test")
    with torch.no_grad():
        predictions = torch.cat(
            [model(test.batch(rows, "cpu")).argmax(1) for rows in torch.arange(10_000).split(500)]
        )
    assert (predictions == test.labels).sum() == 6925
