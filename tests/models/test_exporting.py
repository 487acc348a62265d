import subprocess
import sys
import zipfile

import pytest
import timm
import torch
from torch import nn

import robustbench_nas as rb
from tests.command import TINY_GRID, rbnas

WITHOUT_RBNAS = """
import sys
sys.modules["robustbench_nas"] = sys.modules["timm"] = None
from pathlib import Path
import onnxruntime, torch
for file in Path().glob("*.expected"):
    x, logits, gradient = torch.load(file, weights_only=True)
    found = torch.export.load(file.with_suffix(".pt2")).module()(x.requires_grad_())
    torch.testing.assert_close((found, *torch.autograd.grad(found[:, 0].sum(), x)), (logits, gradient))
    session = onnxruntime.InferenceSession(str(file.with_suffix(".onnx")))
    (found,) = session.run(None, {"images": x.detach().numpy()})
    torch.testing.assert_close(torch.from_numpy(found), logits, rtol=1e-3, atol=1e-4)
    print(file.stem)
"""
SHORT = {"train.epochs": 1, "train.epoch_images": 32, "train.held_out": 0}


def expect(model, file, x):
    logits = model(x.requires_grad_())
    torch.save((x.detach(), logits.detach(), *torch.autograd.grad(logits[:, 0].sum(), x)), file)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_searched_darts_and_fine_tuned_models_run_from_both_formats_without_rbnas(tmp_path, monkeypatch):
    pytest.importorskip("onnxscript")
    monkeypatch.chdir(tmp_path)
    (tmp_path / "tiny.toml").write_text(TINY_GRID.replace('["skip", "dil3"]', '["gabor", "denoise"]'))
    assert rbnas("bench", "--grid", "tiny.toml", "--out", "run", "--workers", 1).code == 0
    colour = torch.rand(40, 3, 32, 32), torch.arange(40) % 3
    torch.save(timm.create_model("test_resnet").state_dict(), "pretrained.pt")
    models = {
        "darts": rb.train(
            "darts:channels=4,cells=3", dataset=colour, eps=0.03, defense="fgsm-rs", set=SHORT, progress=False
        ),
        "timm": rb.train(
            "timm:test_resnet",
            dataset=colour,
            eps=0.03,
            set=SHORT | {"train.start_from": "pretrained.pt"},
            progress=False,
        ),
    }
    expect(rb.load_model("run", row="fgsm-rs"), "searched.expected", torch.rand(7, 1, 8, 8))
    for suffix in ("pt2", "onnx"):
        assert (
            rbnas("export", "run", "--row", "abandit:repeats=1 + fgsm-rs", "--to", f"searched.{suffix}").code
            == 0
        )
        for name, model in models.items():
            rb.export_model(model, f"{name}.{suffix}")
            expect(model, f"{name}.expected", colour[0][:7].clone())
    ran = subprocess.check_output([sys.executable, "-c", WITHOUT_RBNAS], text=True)
    assert sorted(ran.split()) == ["darts", "searched", "timm"]


@pytest.mark.filterwarnings("ignore")
def test_an_export_has_no_paths_of_its_author(tmp_path):
    rb.export_model(rb.create_model("lenet:width=0.1", dataset="digits"), tmp_path / "m.pt2", shape=(1, 8, 8))
    with zipfile.ZipFile(tmp_path / "m.pt2") as archive:
        assert not any(b"normalize.py" in archive.read(name) for name in archive.namelist())


@pytest.mark.filterwarnings("ignore")
def test_the_papers_network_can_be_traced(tmp_path):
    model, x = rb.create_model("abanditnas-6:channels=2", dataset="digits").eval(), torch.rand(3, 1, 8, 8)
    torch.jit.trace(model, x, check_trace=False).save(tmp_path / "model.ts")
    torch.testing.assert_close(torch.jit.load(tmp_path / "model.ts")(x[:2]), model(x[:2]))


class Counting(nn.Linear):
    calls = 0

    def forward(self, x):
        Counting.calls += 1
        return super().forward(x.flatten(1)) + Counting.calls


class Deciding(nn.Linear):
    def forward(self, x):
        return super().forward(x.flatten(1) if x.sum() > 1 else -x.flatten(1))


@pytest.mark.parametrize(
    ("model", "name", "shape", "cure"),
    [
        (Counting(4, 2), "model.pt2", (1, 2, 2), "other logits"),
        (Deciding(4, 2), "model.pt2", (1, 2, 2), "cannot export"),
        (Counting(4, 2), "model.pt2", None, "shape="),
        (Counting(4, 2), "model.pt", (1, 2, 2), ".pt2 or .onnx"),
    ],
)
def test_a_file_that_would_not_be_the_model_is_not_written(tmp_path, model, name, shape, cure):
    (tmp_path / name).write_text("earlier")
    with pytest.raises(rb.InputError, match=cure):
        rb.export_model(model, tmp_path / name, shape=shape)
    assert (tmp_path / name).read_text() == "earlier" and model.training
