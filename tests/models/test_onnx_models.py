"""ONNX files are models, as verification benchmarks publish them."""

import json

import numpy as np
import pytest
import torch
from torch import nn

import robustbench_nas as rb
from tests.command import rbnas

onnx = pytest.importorskip("onnx")

RANDOM = torch.Generator().manual_seed(0)
X, WEIGHT = torch.rand(9, 3, 2, 4, generator=RANDOM), torch.randn(24, 5, generator=RANDOM)
ROW = "row = Constant<value = int64[2] {1, -1}>() flat = Reshape(x, row)"
PRODUCT = "y = MatMul(flat, w)"


def written(file, sizes, body, opset=9, weight=WEIGHT, **saving):
    """A graph from `x` to `y`, with the weight `w`."""
    model = onnx.parser.parse_model(
        f'<ir_version: 7, opset_import: ["" : {opset}]> net (float[{sizes}] x) => (float[] y) {{ {body} }}'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight.numpy(), "w"))
    onnx.save(model, file, **saving)
    return str(file)


def scores(x):
    return x.flatten(1) @ WEIGHT


def scores_by_pixel(x):
    return scores(x.permute(0, 2, 3, 1))


NORM = """one = Constant<value = float[3] {1, 1, 1}>() zero = Sub(one, one)
    same = BatchNormalization<training_mode = 0, epsilon = 0.0>(x, one, zero, zero, one)
    flat = Flatten(same)"""
FILES = {
    "a batch of one": ("1, 3, 2, 4", f"{ROW} {PRODUCT}", 9, "", scores),
    "channels last": ("N, 2, 4, 3", f"flat = Flatten(x) {PRODUCT}", 13, "", scores_by_pixel),
    "a flat row of pixels": ("4, 24", "y = MatMul(x, w)", 9, ":order=hwc", scores_by_pixel),
    "a flat column, in an old opset": ("1, 24, 1", f"flat = Flatten(x) {PRODUCT}", 6, ":order=chw", scores),
    "open sizes, and batch norm": ("N, C, H, W", f"{NORM} {PRODUCT}", 15, ":shape=3x2x4", scores),
    "the weight on the left": (
        "1, 3, 2, 4",
        "n = Constant<value = int64[1] {24}>() flat = Reshape(x, n) t = Transpose(w) y = MatMul(t, flat)",
        9,
        "",
        scores,
    ),
}


@pytest.mark.parametrize("kind", FILES)
def test_a_file_gives_its_networks_logits_and_gradient_for_any_batch(tmp_path, kind):
    sizes, body, opset, options, network = FILES[kind]
    file = written(tmp_path / "net.onnx", sizes, body, opset, save_as_external_data=True, size_threshold=400)
    state, x = torch.get_rng_state(), X.clone().requires_grad_()
    model = rb.load_model(file + options)
    assert torch.equal(state, torch.get_rng_state())
    found, wanted = ((y, torch.autograd.grad(y.square().sum(), x)) for y in (model(x), network(x)))
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)


def test_large_weights_that_the_file_computes_are_read(tmp_path):
    kernel = torch.randn(400, 3, 2, 4, generator=RANDOM)
    file = written(tmp_path / "net.onnx", "1, 3, 2, 4", "k = Neg(w) y = Conv(x, k)", weight=kernel)
    torch.testing.assert_close(rb.load_model(file)(X), -X.flatten(1) @ kernel.flatten(1).T)


@pytest.mark.parametrize(
    ("sizes", "body", "cause"),
    [
        ("1, 24", "y = MatMul(x, w)", "order=chw"),
        ("1, 3, 4, 2", f"{ROW} {PRODUCT}", "takes inputs of 3x4x2, but the images are 3x2x4"),
        ("N, 3, H, W", f"{ROW} {PRODUCT}", "shape="),
        ("1, 24", "z = RandomNormalLike(x) y = MatMul(z, w)", "differ from those of onnxruntime"),
        ("1, 24", "y = NoSuchOp(x)", "onnxruntime cannot run"),
    ],
)
def test_what_a_file_leaves_in_doubt_is_refused(tmp_path, sizes, body, cause):
    with pytest.raises(rb.InputError, match=cause):
        rb.load_model(written(tmp_path / "net.onnx", sizes, body))(X)


def test_a_file_without_its_weights_is_refused_and_none_is_trained(tmp_path):
    saving = {"save_as_external_data": True, "size_threshold": 0, "location": "weights.bin"}
    file = written(tmp_path / "net.onnx", "1, 24", "y = MatMul(x, w)", **saving)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(rb.InputError, match=r"weights\.bin"):
        rb.load_model(file)
    with pytest.raises(rb.InputError, match="pretrained = true"):
        rb.create_model(file, dataset="digits")


def test_a_file_is_attacked_and_bounded_as_its_network_is(tmp_path):
    model = rb.load_model(written(tmp_path / "net.onnx", "1, 3, 2, 4", f"{ROW} {PRODUCT}"))
    network, y = nn.Sequential(nn.Flatten(), nn.Linear(24, 5, bias=False)), scores(X).argmax(1)
    network[1].weight.data = WEIGHT.T
    found, wanted = (
        (rb.evaluate(one, X, y, eps=0.05, attacks="fgsm").robust, rb.certify(one, X, y, eps=0.05))
        for one in (model, network)
    )
    torch.testing.assert_close(found, wanted)
    assert 0 < found[1].sum() < len(X)


@pytest.mark.slow
def test_the_command_and_a_grid_evaluate_a_file_and_notice_a_change_of_its_graph(tmp_path):
    np.savez(data := tmp_path / "test.npz", x=X.numpy(), y=scores(X).argmax(1).numpy())
    file = written(tmp_path / "net.onnx", "1, 24", "y = Gemm<alpha = 1.0>(x, w)", 13)
    options = ("--dataset", f"{data}:classes=5", "--eps", 0.05, "--attack", "fgsm", "--json")
    assert json.loads(rbnas("evaluate", f"{file}:order=chw", *options).out)["clean_accuracy"] == 1
    (tmp_path / "grid.toml").write_text(
        'dataset = "test.npz:classes=5"\neps = 0.05\nmodels = ["net.onnx:order=chw"]\npretrained = true\n'
        'ranking_attack = "fgsm"'
    )
    for alpha, accuracy in ((1.0, 1), (-1.0, 0)):
        written(tmp_path / "net.onnx", "1, 24", f"y = Gemm<alpha = {alpha}>(x, w)", 13)
        ran = rbnas("bench", "--grid", tmp_path / "grid.toml", "--out", tmp_path / "run", "--workers", 1)
        assert ran.code == 0, ran.err
        assert rb.load_report(tmp_path / "run").leaderboard[0].rows[0].clean.mean == accuracy
