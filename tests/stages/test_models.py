"""The model that gets attacked is the one that was meant."""

import numpy as np
import pytest
import torch

import robustbench_nas as rb
from robustbench_nas.core.genotype import GenotypeNetwork, NetworkSize
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.grids.schema import Block
from robustbench_nas.models.building import build_model
from robustbench_nas.models.zoo.published import SIX_CELLS
from robustbench_nas.planning.resolving.names import resolve_block
from robustbench_nas.stages.inputs import open_given
from robustbench_nas.stages.specs import GivenModel
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.testing import check_defense
from tests.command import TINY_GRID, rbnas

WRAPPERS = """
import torch
from robustbench_nas.defenses.adversarial import Standard

class InPlace(Standard):
    def wrap(self, model):
        model.register_forward_hook(lambda _, __, logits: 0 * logits + torch.arange(logits.shape[1]))
        return model

class Unsaved(Standard):
    def wrap(self, model):
        shift = torch.rand(())
        model.register_forward_hook(lambda _, __, logits: logits + shift)
        return model
"""


@pytest.fixture
def train(tmp_path, install_plugin):
    install_plugin("wrappers", WRAPPERS, defenses={"in-place": "InPlace", "unsaved": "Unsaved"})
    short = [f"--set=train.{key}" for key in ("epochs=1", "epoch_images=8", "held_out=8", "check_steps=1")]
    flags = ["--dataset", "digits", "--eps", "0.1", "--out", tmp_path / "run", "--seed", 1, *short]
    return lambda defense: rbnas("train", "lenet5", "--defense", defense, *flags)


def test_a_wrapper_that_edits_the_model_in_place_is_saved_too(train):
    assert rb.load_model(train("in-place").out.strip())(torch.rand(1, 1, 8, 8)).tolist() == [list(range(10))]


def test_a_model_that_its_file_cannot_restore_fails_its_training(train):
    result = train("unsaved")
    assert (result.code, "computes something else" in result.err) == (1, True)
    with pytest.raises(AssertionError, match="a saved model"):
        check_defense("unsaved")


def test_a_training_starts_again_if_its_search_has_since_found_another_network(tmp_path, monkeypatch):
    (tmp_path / "tiny.toml").write_text(TINY_GRID)
    command = ["bench", "--grid", tmp_path / "tiny.toml", "--out", tmp_path, "--workers", 1]
    with monkeypatch.context() as patch:
        patch.setattr("robustbench_nas.stages.kinds.training.epoch_file", lambda *_, **__: 1 / 0)
        assert rbnas(*command).code == 1
    (checkpoint,) = tmp_path.glob("stages/train-*/checkpoint.pt")
    (genotype,) = tmp_path.glob("stages/search-*/genotype.json")
    genotype.write_text(genotype.read_text().replace("\n", " "))
    StageFolder(genotype.parent).write_digest(genotype)
    assert rbnas(*command).code == 0
    assert checkpoint.with_name("log.txt").read_text().count("Epoch 1 of 1") == 2


def given(name, weights=None):
    model = GivenModel(name=str(name), weights=weights and str(weights), mean=None, std=None)
    return open_given(model, open_dataset(resolve_dataset("digits"), None))


def test_options_that_leave_the_weights_alike_still_make_another_model(tmp_path):
    torch.save(rb.create_model("abanditnas-6:channels=2", dataset="digits").state_dict(), tmp_path / "w.pt")
    keys = [
        given(f"abanditnas-6:channels=2,stem_stride={stride}", tmp_path / "w.pt")[1] for stride in (1, 2, 1)
    ]
    assert keys[0] == keys[2] != keys[1]


def test_a_genotype_with_weights_is_built_at_the_grids_size(tmp_path):
    data = open_dataset(resolve_dataset("digits"), None)
    size = NetworkSize(channels=2, stem_stride=2)
    model = build_model(GenotypeNetwork(genotype=SIX_CELLS, size=size), data.info, seed=0).eval()
    torch.save(model.state_dict(), tmp_path / "w.pt")
    (tmp_path / "cells.json").write_text(SIX_CELLS.model_dump_json())
    block = Block(dataset="digits", eps=0.1, models="cells.json", weights="w.pt", network=size)
    opened, _ = open_given(resolve_block(block, tmp_path).given["cells.json"], data)
    x = data.load("test").batch(torch.arange(4), "cpu")
    assert torch.equal(opened(x), model(x))


def test_a_numpy_seed_gives_the_same_model():
    first, second = (rb.create_model("lenet5", dataset="digits", seed=seed) for seed in (1, np.int64(1)))
    torch.testing.assert_close(first.state_dict(), second.state_dict())


def test_each_python_file_gets_its_own_neighbours(tmp_path):
    net = "from torch import nn\nfrom parts import Act\ndef make():\n    return nn.Sequential(Act(), {})"
    for name in ("ReLU", "Tanh"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "parts.py").write_text(f"from torch.nn import {name} as Act")
        (tmp_path / name / "net.py").write_text(net.format("nn.AdaptiveAvgPool2d((2, 5)), nn.Flatten()"))
        assert type(given(tmp_path / name / "net.py:make")[0][0]).__name__ == name
