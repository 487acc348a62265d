"""What the loader makes of checkpoints, classes and programs, and what it says about them."""

import argparse
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from robustbench_nas.core.errors import InputError
from robustbench_nas.plugins.calling import Maker
from tests.data.test_folders import opened as opened_data
from tests.data.test_folders import write
from tests.models.test_loading import X, opened
from tests.models.test_weights import prefixed

SOURCE = """
import torch
from torch import nn
from torch.nn.utils import prune

from robustbench_nas.plugins.calling import Maker

def make(classes: int = 10):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, classes))

def half():
    return make().half()

def seeded():
    torch.manual_seed(0)
    return make()

def seeded_otherwise():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 2, 1, bias=False), nn.BatchNorm2d(2), *make()[:1], nn.Linear(128, 10))
    nn.init.kaiming_normal_(model[-1].weight)
    nn.init.zeros_(model[-1].bias)
    return model

class Deciding(nn.Sequential):
    def __init__(self):
        super().__init__(*make())

    def forward(self, x):
        return super().forward(x).argmax(1)

class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.members = [make(), make()]

    def forward(self, x):
        return sum(member(x) for member in self.members)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text(SOURCE)


def saved(classes=10, form=lambda state: state):
    """A network whose weights no initialiser would give."""
    model = nn.Sequential(nn.Flatten(), nn.Linear(64, classes))
    nn.init.normal_(model[1].weight)
    torch.save(form(model.state_dict()), "w.pt")
    return model


def codes(model):
    return [warning.code for warning in model.rbnas_warnings]


def pair(mean_key, std_key, scale=1):
    return {mean_key: torch.full((1, 1, 1), 0.5 * scale), std_key: torch.full((1, 1, 1), 0.25 * scale)}


@pytest.mark.parametrize(
    ("form", "expected"),
    [
        (lambda state: prefixed("1.", state) | pair("0.mu", "0.sigma"), []),
        (lambda state: state | pair("input_means", "input_stds"), []),
        (
            lambda state: {
                "model": prefixed("module.model.", state)
                | prefixed("module.attacker.model.", state)
                | pair("module.normalizer.new_mean", "module.normalizer.new_std")
                | pair("module.attacker.normalize.new_mean", "module.attacker.normalize.new_std")
            },
            [],
        ),
        (lambda state: state | pair("pixel_mean", "pixel_std", 255), ["stored-normalisation"]),
        (lambda state: {"net": state, "mean": np.array([0.5]), "std": 0.25}, ["stored-normalisation"]),
        (
            lambda state: {"net": state, "args": argparse.Namespace(mean=[0.5], std=[0.25])},
            ["stored-normalisation"],
        ),
    ],
)
def test_a_stored_normalisation_is_taken(form, expected):
    network, model = saved(form=form), opened("net.py:make", "w.pt")
    assert torch.equal(model(X), network((X - 0.5) / 0.25))
    assert codes(model) == expected


def test_the_user_overrules_a_noted_normalisation_and_a_results_mean_is_none():
    network = saved(form=lambda state: {"net": state, "mean": 0.5, "std": 0.25})
    assert torch.equal(opened("net.py:make", "w.pt", mean=0, std=1)(X), network(X))
    network = saved(form=lambda state: {"net": state, "accuracy": {"mean": 0.5, "std": 0.25}})
    assert torch.equal(opened("net.py:make", "w.pt")(X), network(X))


def test_untrained_weights_are_refused_or_warned_of():
    with pytest.raises(InputError, match="random weights"):
        opened("net.py:Listed")
    torch.save(opened("net.py:seeded").state_dict(), "new.pt")
    for arguments in (["net.py:seeded"], ["net.py:seeded_otherwise"], ["net.py:make", "new.pt"]):
        assert codes(opened(*arguments)) == ["untrained-weights"]


def test_a_factory_in_half_precision():
    network = saved()
    assert torch.equal(opened("net.py:half", "w.pt")[1].weight, network[1].weight.half())


def test_one_more_output_is_judged_and_more_get_only_advice_that_works():
    network, model = saved(11), opened("net.py:make:classes=11", "w.pt")
    assert torch.equal(model(X), network(X))
    assert codes(model) == ["extra-output"]
    saved(10)
    assert not codes(opened("net.py:Deciding", "w.pt"))
    saved(12)
    with pytest.raises(InputError, match=r"12 classes, not 10\.$"):
        opened("net.py:make:classes=12", "w.pt")


@pytest.mark.parametrize(
    ("names", "options", "classes", "labels"),
    [
        (["n01440764", "n02102040", "n02979186"], "", 3, [0, 1, 2]),
        (["1", "2", "3"], ":labels=numbers", 3, [0, 1, 2]),
        (["a", "b"], "", 3, [0, 1]),
    ],
)
@pytest.mark.parametrize("is_named", [False, True])
def test_advice_on_classes_works_when_followed(tmp_path, names, options, classes, labels, is_named):
    write(tmp_path / "data", *(f"{name}/1.png" for name in names), shape=(8, 8))
    Path("any.py").write_text(f"{SOURCE}\ndef fitted(info):\n    return make(info.classes)")
    text, network = "any.py:fitted" if is_named else f"net.py:make:classes={classes}", saved(classes)
    with pytest.raises(InputError) as refusal:
        opened(text, "w.pt", dataset=opened_data("data", options))
    dataset = opened_data("data", options + re.search(r"add (:\S+)", str(refusal.value))[1])
    assert torch.equal(opened(text, "w.pt", dataset=dataset)(X), network(X))
    assert dataset.load("test").labels.tolist() == labels


def test_an_imagenet_model_chooses_among_a_subsets_classes(tmp_path):
    write(tmp_path / "data", "n01440764/tench.png", "n02123045/tabby.png", shape=(8, 8))
    network = saved(1000)
    model = opened("net.py:make:classes=1000", "w.pt", dataset=opened_data("data", ":labels=sorted"))
    assert torch.equal(model(X), network(X)[:, [0, 281]])


def test_the_datas_warnings_come_with_the_model(tmp_path):
    write(tmp_path / "data", "1.png", "2.png", shape=(8, 8))
    (tmp_path / "data" / "labels.csv").write_text("1.png,0\n2.png,1\ngone.png,1\n")
    saved(2)
    assert codes(opened("net.py:make:classes=2", "w.pt", dataset=opened_data("data"))) == ["missing-images"]


def exported(network):
    shapes = ({0: torch.export.Dim.AUTO},)
    torch.export.save(torch.export.export(network, (X,), dynamic_shapes=shapes), "program.pt2")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("save", "kind"),
    [
        (
            lambda network: torch.jit.freeze(torch.jit.script(network.eval())).save("program.pt2"),
            "TorchScript",
        ),
        pytest.param(exported, "torch.export", marks=pytest.mark.slow),
    ],
)
def test_a_program_is_not_run_until_the_user_follows_the_advice(save, kind):
    save(network := saved())
    for arguments in (["program.pt2"], ["net.py:make", "program.pt2"]):
        with pytest.raises(InputError, match=kind) as refusal:
            opened(*arguments)
    Path("program.py").write_text("\n".join(re.findall("`(.*?)`", str(refusal.value))))
    torch.testing.assert_close(opened("program.py:load")(X), network(X))


@pytest.mark.filterwarnings("ignore")
def test_a_module_is_copied_with_the_tensors_that_it_has_computed():
    model = nn.Sequential(nn.utils.weight_norm(nn.Linear(2, 2)), prune.identity(nn.Linear(2, 2), "weight"))
    model.kept = {"output": [model(x := torch.rand(3, 2))], "sparse": torch.eye(2).to_sparse_csr()}
    twin = Maker("models", model, installed=False).make([], {})
    torch.testing.assert_close(twin(x), model(x))
    twin(x).sum().backward()
    assert twin[0].weight_v.grad.any() and twin[1].weight_orig.grad.any() and model[0].weight_v.grad is None
