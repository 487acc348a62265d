import argparse

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.models.io.weights import load_weights
from robustbench_nas.models.normalize import Normalized


def network(outputs=2):
    return nn.Sequential(nn.Conv2d(1, outputs, 3), nn.BatchNorm2d(outputs))


def prefixed(prefix, state):
    return {prefix + name: value for name, value in state.items()}


@pytest.mark.parametrize(
    "form",
    [
        lambda state: state,
        lambda state: {"state_dict": state, "epoch": 3},
        lambda state: {"model": prefixed("module.", state), "optimizer": {"state": {}}},
        lambda state: {"model": "resnet", "model_state_dict": prefixed("_orig_mod.module.", state)},
        lambda state: {name.replace("0.", "0._orig_mod."): value for name, value in state.items()},
        lambda state: {name: value for name, value in state.items() if "tracked" not in name},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_every_usual_form_loads(tmp_path, form, zipped):
    source, target = network(), network()
    torch.save(form(source.state_dict()), tmp_path / "w", _use_new_zipfile_serialization=zipped)
    load_weights(target, tmp_path / "w")
    torch.testing.assert_close(target.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_checkpoint_saved_on_a_gpu(tmp_path, monkeypatch):
    source, target = network(), network()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _: "cuda:3")
    torch.save(source.state_dict(), tmp_path / "w")
    assert b"cuda:3" in (tmp_path / "w").read_bytes()
    load_weights(target, tmp_path / "w")
    assert torch.equal(target[0].weight, source[0].weight)


def test_a_wrapper_keeps_its_normalisation_unless_the_file_has_one(tmp_path):
    source, target = Normalized(network(), 0.25, 0.5), Normalized(network(), 0.75, 1)
    for saved, mean in ((source.model, 0.75), (source, 0.25)):
        save_file(saved.state_dict(), tmp_path / "w")
        load_weights(target, tmp_path / "w")
        assert target.mean.item() == mean
        assert torch.equal(target.model[0].weight, source.model[0].weight)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            prefixed("net.", network().state_dict()),
            r"Missing from the file: 0\.weight, .* more.*Not in.*net\.0",
        ),
        (network().state_dict() | {"extra": torch.ones(1)}, "Not in the model: extra"),
        (network(3).state_dict(), r"0\.weight \(file \(3, 1, 3, 3\), model \(2, 1, 3, 3\)\)"),
        (network(), "could run code"),
        ({"state_dict": network().state_dict(), "args": argparse.Namespace()}, "could run code"),
        ({"epoch": 3}, "no state dict"),
    ],
)
def test_a_mismatch_is_explained_and_changes_nothing(tmp_path, content, message):
    target = network()
    before = target[0].weight.clone()
    torch.save(content, tmp_path / "w")
    with pytest.raises(InputError, match=message):
        load_weights(target, tmp_path / "w")
    assert torch.equal(target[0].weight, before)


@pytest.mark.parametrize("content", [b"", b"<!DOCTYPE html>", b"PK\x03\x04cut", b"version https://git-lfs"])
def test_a_file_that_is_no_checkpoint(tmp_path, content):
    (tmp_path / "w").write_bytes(content)
    with pytest.raises(InputError, match="cut short, or is not"):
        load_weights(network(), tmp_path / "w")
