"""A model is bounded as it was written, or refused for the true cause."""

import copy
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import robustbench_nas as rb
from benchmarks.disguises import Disguised
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.certified import margins_of
from tests.attacks.linear import best_margins, linear_problem

EPS = 0.04
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")


@pytest.fixture
def problem():
    model, x, _ = linear_problem(3, count=20)
    y = model(x).argmax(1)
    truth = best_margins(model, x, y, ThreatModel.parse(EPS)) <= 0
    assert 0 < truth.sum() < len(x)
    return model, x, y, truth


def through_a_view(x):
    result = torch.zeros_like(x)
    result[:, :1] += x[:, :1]
    return x + result


def assigned(x):
    x.data = x.data.clamp(max=2)
    return x


def through_out(x):
    flat = x.flatten(1)
    torch.mul(x.detach(), 1, out=x.detach())
    return flat


def in_a_thread(work):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(work).result()


class Capsule:
    """It hands a tensor's memory to NumPy without a word to the tensor, as compiled code may take it."""

    def __init__(self, tensor):
        self.capsule = torch.utils.dlpack.to_dlpack(tensor.detach())

    def __dlpack__(self, **_):
        return self.capsule

    def __dlpack_device__(self):
        return 1, 0


def overwritten(x):
    values = np.from_dlpack(Capsule(x))
    np.ctypeslib.as_ctypes_type(values.dtype).from_address(values.ctypes.data).value *= 0.99999
    return x


@torch.library.custom_op("tests::relu", mutates_args=())
def namesake(x: torch.Tensor) -> torch.Tensor:
    return x.abs()


def attention(x):
    rows = x.transpose(0, 2)
    return F.scaled_dot_product_attention(rows, rows, rows).transpose(0, 2)


# Most of these change no image that a trace could be checked on.
REFUSED = [
    ("no rule for div", lambda x: x / (1 + x)),
    ("random, since it calls randn", lambda x: x + 0.1 * torch.randn(x.shape)),
    ("it is random", lambda x: x + 1e-6 * random.random()),
    ("decision in Python", lambda x: x if x.max() <= 1 else -x),
    ("numpy", lambda x: x + 0 * torch.from_numpy(x.detach().numpy().copy())),
    ("tolist", lambda x: x + 0 * torch.tensor(x.tolist())),
    ("leave torch", lambda x: x + torch.tensor([image.max() > 1 for image in x]).view(-1, 1, 1, 1)),
    ("leave torch", lambda x: x + x.new_tensor([image.max() * 0 for image in x]).view(-1, 1, 1, 1)),
    ("nonzero", lambda x: -x if len((x > 1).nonzero()) else x),
    ("no rule for copy", through_a_view),
    ("through a view", through_out),
    (r"assigns to a tensor's \.data", assigned),
    ("apply_", lambda x: x.detach().apply_(lambda value: min(value, 2))),
    ("another thread", lambda x: x + in_a_thread(lambda: (x - 1).relu())),
    ("another thread", lambda x: x + in_a_thread(lambda: bool(x.max() > 1))),
    ("changed outside torch", overwritten),
    ("outside torch", lambda x: x + 1e-7 * float(np.from_dlpack(Capsule(x)).mean())),
    ("tests.relu", lambda x: namesake(x.detach())),
    ("mean across the batch", lambda x: x - x.mean(0)),
    ("other steps", lambda x: x if len(x) < 10 else 1 - x),
    ("layer_norm", lambda x: F.layer_norm(x, x.shape[1:])),
    ("no rule for scaled_dot_product", attention),
    ("does not divide", lambda x: x - F.adaptive_max_pool2d(x, 5).mean((2, 3), keepdim=True)),
    ("float16", lambda x: x.half().float()),
]


@pytest.mark.parametrize(("cause", "prepare"), REFUSED, ids=[cause for cause, _ in REFUSED])
def test_a_refusal_names_its_cause(problem, cause, prepare):
    model, x, y, _ = problem
    with pytest.raises(rb.InputError, match=cause):
        rb.certify(Disguised(model, lambda net, x: net(prepare(x))), x, y, eps=EPS)


def test_a_step_that_only_attacked_images_show_is_found(problem):
    model, x, y, _ = problem
    x = x.clamp(0.01, 0.99)

    def rejecting(net, x):
        return net(x) * (-1 if (np.from_dlpack(Capsule(x)) == 0).any() else 1)

    with pytest.raises(rb.InputError, match="other steps"):
        rb.certify(Disguised(model, rejecting), x, y, eps=EPS)


def test_probabilities_that_are_rounded_are_refused(problem):
    model, x, y, _ = problem
    with pytest.raises(rb.InputError, match="softmax"):
        rb.certify(Disguised(model, lambda net, x: net(x).softmax(1).half().float()), x, y, eps=EPS)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_no_float32_copy_is_proved_in_a_models_place(problem, dtype, stored, tmp_path):
    model, x, y, _ = problem
    out = tmp_path if stored else None
    result = rb.evaluate(model.to(dtype), x, y, eps=EPS, attacks="fgsm", certify=True, out=out)
    assert result.certified is None and str(dtype) in result.warnings[-1].message


def written(forward):
    return lambda model: Disguised(model, forward)


def with_layer(change):
    return lambda model: (change(model[1]), model)[1]


IDENTITY = torch.eye(6)
BOUNDED = {
    "linear on rows": written(lambda net, x: net(F.linear(x, IDENTITY, torch.zeros(6)))),
    "linear on columns": written(lambda net, x: net(F.linear(x.mT, IDENTITY).mT)),
    "a weight on the left": written(lambda net, x: net(IDENTITY.flip(0) @ x.flip(2))),
    "one column": written(lambda net, x: (net[1].weight @ x.view(36, 1)).T + net[1].bias),
    "rows as a batch": written(lambda net, x: net((2 * (x.view(-1, 6) @ IDENTITY).relu() / 2).view_as(x))),
    "one image at a time": written(lambda net, x: net(x.view(1, 36))),
    "no batch at all": written(lambda net, x: net[1](x.view(36))[None]),
    "an empty constant": written(lambda net, x: net(torch.cat([torch.tensor([]), x], 1))),
    "an empty slice": written(lambda net, x: net(torch.cat([x[:, :0], x[..., :3].new_empty(0), x], 1))),
    "pieces of the batch": written(lambda net, x: torch.cat([net(piece) for piece in x.split(8)])),
    "reshaped in place": written(lambda net, x: net(x)[:, :, None].clone().squeeze_(2)),
    "inference mode": written(torch.inference_mode()(lambda net, x: net(x))),
    "a side output": written(lambda net, x: {"logits": net(x), "features": F.normalize(x.flatten(1))}),
    "a float64 constant": written(lambda net, x: net(x - torch.zeros(1, dtype=torch.float64).to(x))),
    "weight norm": with_layer(nn.utils.weight_norm),
    "parametrised": with_layer(parametrizations.weight_norm),
    "pruned": with_layer(lambda layer: prune.identity(layer, "weight")),
}


@pytest.mark.parametrize("form", BOUNDED)
def test_each_form_gets_the_exact_answer(problem, form):
    model, x, y, truth = problem
    assert rb.certify(BOUNDED[form](model), x, y, eps=EPS).tolist() == truth.tolist()


def test_a_linear_layer_with_a_kernel_of_its_own_is_bounded(problem):
    """Apple's GPU has one, so that the layer never shows as a product of matrices."""
    model, x, y, truth = problem
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl(
            "linear", lambda given, weight, bias=None: given @ weight.T + (0 if bias is None else bias), "CPU"
        )
        library.impl(
            "linear_backward", lambda _, gradient, weight, __: (gradient @ weight, None, None), "CPU"
        )
        assert rb.certify(model, x, y, eps=EPS).tolist() == truth.tolist()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_training_gets_the_intervals_and_gradients_of_global_pooling(layout):
    pooled = nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)
    )
    plain, x, found = copy.deepcopy(pooled), torch.rand(5, 2, 6, 6), []
    plain[2] = nn.AvgPool2d(4)
    for model in (pooled.to(memory_format=layout), plain):
        highest = margins_of(model, x, torch.arange(5) % 3, ThreatModel.parse(EPS)).high
        found.append([highest, *torch.autograd.grad(highest.sum(), model[0].weight)])
    torch.testing.assert_close(*found)


def test_no_table_has_a_row_and_a_column_for_each_class():
    """With 100,000 classes, one would take 40 GB."""
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(4, 100_000)), torch.rand(2, 1, 2, 2)
    model[1].bias.data[7] = 10
    assert rb.certify(model, x, torch.tensor([7, 7]), eps=EPS).all()
