import argparse
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch import nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.models.io.weights import fill, load_weights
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
        lambda state: {"run": [3, {"best": prefixed("wrapper.backbone_", state)}]},
        lambda state: {"state_dict": state, "args": argparse.Namespace(), "best": np.float64(0.5)},
        lambda state: argparse.Namespace(weights=prefixed("net.", state)),
        lambda state: {"model": state, "copy": prefixed("ema.", state)},
        lambda state: prefixed("module.", state) | {"n_averaged": torch.tensor(3), "epoch": 3},
        lambda state: state | {"0.total_ops": torch.tensor([12.0]), "global_step": torch.tensor(7.0)},
    ],
)
@pytest.mark.parametrize("zipped", [True, False])
def test_every_usual_form_loads(tmp_path, form, zipped):
    source, target = network(), network()
    torch.save(form(source.state_dict()), tmp_path / "w", _use_new_zipfile_serialization=zipped)
    assert not fill(target, tmp_path / "w").warnings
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
        (prefixed("net.", network()[:1].state_dict()), r"Missing from the file: 1\.weight, .* more"),
        (network().state_dict() | {"2.bias": torch.ones(1)}, r"Not in the model: 2\.bias"),
        (network().state_dict() | {"mask": torch.ones(3)}, "Not in the model: mask"),
        (
            prefixed("net.", network().state_dict()) | {"denoiser.weight": torch.eye(2)},
            "lacks: denoiser.*w:net$",
        ),
        ({"teacher": network().state_dict(), "student": network().state_dict()}, "teacher, student. Pick"),
        (network(3).state_dict(), r"0\.weight \(file \(3, 1, 3, 3\), model \(2, 1, 3, 3\)\)"),
        (argparse.Namespace(), "could run code"),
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


def assert_same(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("form", "usual_key", "key"),
    [
        (lambda raw, ema: {"model_ema": ema.state_dict(), "model": raw.state_dict()}, "model", "model_ema"),
        (lambda raw, ema: raw.state_dict() | prefixed("ema.module.", ema.state_dict()), ".", "ema"),
        (lambda raw, ema: {"net": raw.state_dict(), "swa": dict(ema.named_parameters())}, "net", "swa"),
        (
            lambda raw, ema: {"net": raw.state_dict(), "ema": {"shadow": list(ema.parameters())}},
            "net",
            "ema.shadow",
        ),
        (
            lambda raw, ema: {"state_dict": nn.ModuleDict({"teacher": ema, "model": raw}).state_dict()},
            "state_dict.model",
            "state_dict.teacher",
        ),
    ],
)
def test_of_two_sets_the_usual_one_is_used_and_either_can_be_picked(tmp_path, form, usual_key, key):
    raw, averaged, target, file = network(), network(), network(), tmp_path / "w"
    torch.save(form(raw, averaged), file)
    (warning,) = fill(target, file).warnings
    assert_same(target, raw)
    assert f"under {usual_key!r} was used" in warning.message
    assert f"{file}:{key} " in warning.message
    for picked, expected in ((key, averaged), (usual_key, raw)):
        assert not fill(target, Path(f"{file}:{picked}")).warnings
        assert_same(target, expected)
    with pytest.raises(InputError, match="no weights for this model under 'other'"):
        fill(target, Path(f"{file}:other"))


@pytest.mark.parametrize("extra", [{"net.temperature": torch.tensor(2.0)}, {"loss.weight": torch.ones(5)}])
def test_values_that_may_have_mattered_get_a_warning(tmp_path, extra):
    torch.save(prefixed("net.", network().state_dict()) | extra, tmp_path / "w")
    (warning,) = fill(network(), tmp_path / "w").warnings
    assert next(iter(extra)) in warning.message


def test_a_wrapper_takes_the_weights_of_the_bare_network(tmp_path):
    source, target = network(), nn.ModuleDict({"backbone": network()})
    torch.save(source.state_dict(), tmp_path / "w")
    load_weights(target, tmp_path / "w")
    assert_same(target["backbone"], source)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "save",
    [
        torch.save,
        lambda model, file: torch.save(
            {"net": nn.DataParallel(model)}, file, _use_new_zipfile_serialization=False
        ),
        lambda model, file: torch.jit.script(model).save(file),
    ],
)
def test_only_the_weights_of_a_saved_module_are_read(tmp_path, monkeypatch, save):
    source, target = network(), network()
    save(source, tmp_path / "w")
    monkeypatch.delattr(torch.jit, "load")
    load_weights(target, tmp_path / "w")
    assert_same(target, source)


@pytest.mark.filterwarnings("ignore")
def test_quantised_weights(tmp_path):
    source, target = (torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3))) for _ in "12")
    torch.save({"model": source.state_dict(), "args": argparse.Namespace()}, tmp_path / "w")
    load_weights(target, tmp_path / "w")
    assert torch.equal(target(torch.eye(4)), source(torch.eye(4)))
