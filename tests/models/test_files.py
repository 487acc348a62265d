import pytest
import timm
import torch
from safetensors.torch import save_file

import robustbench_nas as rb
from robustbench_nas.core.component import Component
from robustbench_nas.core.genotype import GenotypeNetwork, NetworkSize
from robustbench_nas.data.built_in.digits import Digits
from robustbench_nas.models.building import build_model, resolve_model
from robustbench_nas.models.io.files import save_model
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.models.zoo.published import SIX_CELLS
from tests.models.helpers import built, disturbed

X = torch.rand(3, 1, 8, 8, generator=torch.Generator().manual_seed(0))
SEARCHED = GenotypeNetwork(genotype=SIX_CELLS, size=NetworkSize(channels=2, cells=4, stem_stride=2))
LENET = resolve_model("lenet:width=0.1", NetworkSize())


@pytest.mark.parametrize("architecture", [SEARCHED, LENET])
def test_one_file_gives_the_same_logits_and_equal_models_equal_bytes(architecture, tmp_path):
    model = disturbed(build_model(architecture, Digits.info, seed=5)).eval()
    save_model(tmp_path / "first", model, architecture, Digits.info)
    loaded = rb.load_model(str(tmp_path / "first"))
    assert not any(module.training for module in loaded.modules())
    assert torch.equal(loaded(X), model(X))
    save_model(tmp_path / "second", loaded, architecture, Digits.info)
    assert (tmp_path / "first").read_bytes() == (tmp_path / "second").read_bytes()


def test_a_fine_tuned_timm_model_reloads_without_a_download_and_with_its_own_normalisation(
    tmp_path, monkeypatch
):
    asked, create = [], timm.create_model
    monkeypatch.setattr(
        timm,
        "create_model",
        lambda name, pretrained, **options: asked.append(pretrained) or create(name, **options),
    )
    architecture = resolve_model("timm:test_resnet,pretrained=true,size=16", NetworkSize())
    model = build_model(architecture, Digits.info, seed=1).eval()
    assert not isinstance(model.model, Normalized)
    save_model(tmp_path / "model", model, architecture, Digits.info)
    assert torch.equal(rb.load_model(tmp_path / "model")(X), model(X))
    assert asked == [True, False]


def test_a_model_file_never_runs_a_python_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "net.py").write_text("open('ran', 'w').close()")
    architecture = Component(name="net.py:make", path=str(tmp_path / "net.py"))
    save_model(tmp_path / "model", built("lenet:width=0.1"), architecture, Digits.info)
    with pytest.raises(rb.InputError, match=r"net\.py:make --weights"):
        rb.load_model("model")
    assert not (tmp_path / "ran").exists()
    assert str(tmp_path).encode() not in (tmp_path / "model").read_bytes()


def test_a_model_file_never_sends_timm_to_a_hub(tmp_path, monkeypatch):
    monkeypatch.delattr(timm, "create_model")
    architecture = Component(name="timm", options={"name": "hf-hub:someone/something"})
    save_model(tmp_path / "model", built("lenet:width=0.1"), architecture, Digits.info)
    with pytest.raises(rb.InputError, match="timm has no model"):
        rb.load_model(tmp_path / "model")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:-10]), "cut short"),
        (lambda path: path.write_bytes(path.read_bytes().replace(b'format\\":1', b'format\\":9')), "Upgrade"),
        (lambda path: path.unlink(), "No such file"),
        (lambda path: torch.save({"w": X}, path), "--weights"),
        (lambda path: save_file({"w": X}, path), "--weights"),
    ],
)
def test_a_file_that_is_not_a_whole_model_is_refused(tmp_path, damage, message):
    save_model(tmp_path / "model", built("lenet:width=0.1"), LENET, Digits.info)
    damage(tmp_path / "model")
    with pytest.raises(rb.InputError, match=message):
        rb.load_model(tmp_path / "model")
