import itertools
import random
import subprocess
import sys
import zipfile

import numpy as np
import pytest
import timm
import torch
from torch import nn
from torch.nn import functional as F

import robustbench_nas as rb
from robustbench_nas.models.export import exporting
from tests.command import TINY_GRID, rbnas
from tests.device.faults import padded_pooling
from tests.device.simulated import simulated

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
    for name in ("darts", "searched", "timm"):
        x, logits, _ = torch.load(f"{name}.expected", weights_only=True)
        torch.testing.assert_close(rb.load_model(f"{name}.onnx")(x), logits, rtol=1e-3, atol=1e-4)
        assert b"normalize.py" not in (tmp_path / f"{name}.onnx").read_bytes()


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


SHAPE, X = (2, 2, 2), torch.rand(40, 2, 2, 2, generator=torch.Generator().manual_seed(0))
MASK = torch.tensor([0, 0, -torch.inf])


class Written(nn.Module):
    """`call(model, images)` is its forward pass."""

    def __init__(self, call):
        super().__init__()
        self.call, self.calls, self.generator = call, 0, np.random.default_rng(0)
        self.head, self.boxes = nn.Linear(8, 3), nn.Linear(8, 2)

    def forward(self, x):
        return self.call(self, x)

    def scores(self, x):
        return self.head(x.flatten(1))


def exported(model, tmp_path, **options):
    rb.export_model(model, tmp_path / "model.pt2", shape=SHAPE, **options)
    return torch.export.load(tmp_path / "model.pt2").module()


def changing_late(model, x):
    model.calls += 1
    return model.scores(x) * (model.calls < 1000)


def assigning(model, x):
    x.data = x.clamp(1e-9, 1)
    return model.scores(x)


def assigning_without_gradients(model, x):
    with torch.no_grad():
        x.data = torch.where(x == 2, 0, x)
    return model.scores(x)


HIDDEN, GENERATOR = itertools.count(), np.random.default_rng(0)
REFUSED = {
    "pieces": (lambda m, x: torch.cat([m.scores(p) for p in x.split(500)]), r"its batch, at line.*split"),
    "one size": (lambda m, x: m.scores(-x if x.shape[0] == 64 else x), r"its batch, at line.*== 64"),
    "single image": (lambda m, x: m.scores(-x if x.shape[0] == 1 else x), "a single image"),
    "python": (lambda m, x: m.scores(x) * (random.random() > 1e-6), "Python's `random`"),
    "numpy": (lambda m, x: m.scores(x) * (np.random.rand() > 1e-6), "numpy.random"),
    "own generator": (lambda m, x: m.scores(x) * (m.generator.random() > 1e-6), "Written.generator"),
    "counter": (changing_late, "Written.calls"),
    "hidden state": (lambda m, x: m.scores(x) * (next(HIDDEN) % 16 < 15) + MASK.clamp(-1e9), "call to call"),
    "decision": (lambda m, x: m.scores(x if x.sum() > 1 else -x), r"cannot export.*at line.*x.sum\(\) > 1"),
    ".data": (assigning, r"assignment to \.data, at line"),
    ".data without gradients": (assigning_without_gradients, r"assignment to \.data, at line"),
    ".data in place": (lambda m, x: m.scores(x.data.mul_(2)), r"use of \.data, at line.*mul_"),
    "a file's generator": (lambda m, x: m.scores(x) * (GENERATOR.random() > 1e-6), "`GENERATOR`"),
    "two heads": (lambda m, x: (m.scores(x), m.boxes(x.flatten(1))), "classes="),
    "only NaN": (lambda m, x: m.scores(x) * torch.nan, "no finite logit"),
}


@pytest.mark.parametrize("kind", REFUSED)
def test_a_file_that_would_not_be_the_model_is_not_written(tmp_path, capfd, kind):
    call, cause = REFUSED[kind]
    model, file = Written(call), tmp_path / "model.pt2"
    file.write_text("earlier")
    with pytest.raises(rb.InputError, match=cause):
        rb.export_model(model, file, shape=SHAPE)
    assert [*tmp_path.iterdir()] == [file] and file.read_text() == "earlier"
    assert model.training and model.calls == 0 and not capfd.readouterr().err


@pytest.mark.parametrize(
    ("name", "shape", "hint"),
    [("model.pt2", None, "shape="), ("model.pt", SHAPE, ".pt2 or .onnx"), ("model.pt2", (1, 2, 2), "1x2x2")],
)
def test_a_wrong_name_or_shape_is_refused(tmp_path, name, shape, hint):
    with pytest.raises(rb.InputError, match=hint):
        rb.export_model(Written(Written.scores), tmp_path / name, shape=shape)


@pytest.mark.parametrize(
    ("call", "classes"),
    [
        (lambda m, x: (x.flatten(1), {"out": m.scores(x) + MASK}), None),
        (lambda m, x: [m.boxes(x.flatten(1)), m.scores(x) + MASK], 3),
    ],
)
def test_the_file_gives_the_logits_among_the_outputs_with_their_masked_class(tmp_path, call, classes):
    model = Written(call)
    torch.testing.assert_close(exported(model, tmp_path, classes=classes)(X), model.scores(X) + MASK)


def test_the_file_keeps_the_row_of_a_single_image_that_the_model_squeezes(tmp_path):
    model = Written(lambda m, x: m.head(x.flatten(1)[:, :, None].squeeze()))
    torch.testing.assert_close(exported(model, tmp_path)(X[:1]), model.scores(X[:1]))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_torchscript_is_named_as_the_cause(tmp_path):
    with pytest.raises(rb.InputError, match="TorchScript"):
        exported(torch.jit.script(nn.Sequential(nn.Flatten(), nn.Linear(8, 3))), tmp_path)


@pytest.mark.parametrize(
    "is_special",
    [lambda x: x == 0, lambda x: x == 1, lambda x: x == x.flip(3)],
    ids=["black", "white", "ties"],
)
def test_a_file_that_differs_only_where_noise_never_goes_is_not_written(tmp_path, monkeypatch, is_special):
    model = Written(Written.scores)
    monkeypatch.setattr(exporting, "traced", lambda *_: None)
    monkeypatch.setitem(
        exporting.FORMATS, ".onnx", lambda _: (b"", lambda x: model.scores(x + is_special(x)))
    )
    with pytest.raises(rb.InputError, match="equal or saturated pixels"):
        rb.export_model(model, tmp_path / "model.onnx", shape=SHAPE)


def test_a_program_draws_from_torchs_generator_as_the_model_does(tmp_path):
    program = exported(Written(lambda m, x: m.scores(x + torch.randn(x.shape))), tmp_path)
    assert not torch.equal(program(X), program(X))


def naming_the_cpu(model, x):
    with torch.no_grad():
        ramp = torch.arange(2, device=x.device) + torch.eye(2)
    x = x.to("cpu", torch.float64).float() * ramp + torch.full_like(x, 0.5, device=x.device)
    pooled = F.avg_pool2d(x.contiguous(memory_format=torch.channels_last), 3, 1, 1)
    return model.scores(pooled) + torch.tensor([1.0, 2, 3]) + MASK.clamp(-1).to(x.device)


def test_a_program_has_the_models_logits_and_gradient_on_a_gpu_with_the_pooling_fault(tmp_path):
    def answers(call, x):
        logits = call(x.requires_grad_())
        return logits.cpu(), torch.autograd.grad(logits[:, 0].sum(), x)[0].cpu()

    model = Written(naming_the_cpu)
    program, wanted = exported(model, tmp_path), answers(model, X.clone())
    with simulated("cuda", faults=[padded_pooling]):
        found = answers(program.to("cuda"), X.to("cuda"))
    torch.testing.assert_close(found, wanted)


@pytest.mark.slow
def test_a_call_that_onnx_lacks_is_named_by_its_layer_or_line(tmp_path):
    pytest.importorskip("onnxscript")
    for model, place in (
        (nn.Sequential(nn.AdaptiveMaxPool2d(3), nn.Flatten()), r"in its layer 0 \(AdaptiveMaxPool2d\)"),
        (Written(lambda _, x: F.adaptive_max_pool2d(x, 3).flatten(1)), r"at line \d+ of .*test_exporting"),
    ):
        with pytest.raises(rb.InputError, match=place) as refusal:
            rb.export_model(model, tmp_path / "model.onnx", shape=(1, 8, 8))
        assert "\x1b" not in str(refusal.value) and not [*tmp_path.iterdir()]
