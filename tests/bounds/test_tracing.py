"""A model is bounded as it was written, or refused for the true cause."""

import copy
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

import robustbench_nas as rb
from benchmarks.disguises import Disguised
from robustbench_nas.bounds.rule import NoBoundsError
from robustbench_nas.bounds.tracing import trace, trace_for_training
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.certified import margins_of
from tests.attacks.linear import best_margins, linear_problem

EPS = 0.04
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore:Sparse")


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


def gathered(x, into=torch.zeros):
    """Each image's mean, in a tensor that no call on the images gave."""
    means = into(len(x))
    for place in range(len(x)):
        means[place] = x[place].detach().mean()
    return means


def through_shared_memory(x):
    means = np.zeros(len(x), "float32")
    gathered(x, lambda _: torch.from_numpy(means))
    return -x if means.max() > 1 else x


def assigned_to_another(x):
    other = torch.zeros(1)
    other.data = x.detach()
    return x


def as_list(x):
    values: list[float] = x.double().flatten().tolist()
    return values


def typed(x):
    assert type(x) is torch.Tensor
    return x


class Subclass(torch.Tensor):
    pass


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


def rarely(draw):
    return lambda x: -x if draw() < 1e-9 else x


def deciding(read):
    return lambda x: -x if np.max(read(x.detach())) > 1 else x


GENERATOR = np.random.default_rng(0)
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
    ("tolist", deciding(lambda x: gathered(x).tolist())),
    ("numpy", deciding(lambda x: x.as_subclass(Subclass).numpy())),
    ("numpy", deciding(lambda x: torch.from_dlpack(torch.utils.dlpack.to_dlpack(x[..., 1:])).numpy())),
    ("leave torch", deciding(lambda x: torch.Tensor([image.max() for image in x]).numpy())),
    ("tensor_split", lambda x: x + len(torch.ones(2).tensor_split((x.max() > 1).long()[None])[0])),
    ("memory that it shares", through_shared_memory),
    ("tolist in its TorchScript", deciding(lambda x: torch.jit.script(as_list)(x))),
    (r"assigns to a tensor's \.data", assigned_to_another),
    ("Python's `random`", rarely(random.random)),
    ("`numpy.random`", rarely(np.random.rand)),
    ("`GENERATOR`", rarely(GENERATOR.random)),
    ("another thread", lambda x: typed(x) + in_a_thread(lambda: bool(x.max() > 1))),
    ("statistics from its input, in instance_norm", F.instance_norm),
    (r"pad \(circular\)", lambda x: F.pad(x, (1, 1, 1, 1), "circular")[..., 2:, 2:]),
    ("padding with -inf", lambda x: F.max_pool2d(F.pad(x, (0, 1, 0, 1), value=-torch.inf), 2, 1)),
    ("power", lambda x: x**3),
    ("across the batch", lambda x: x.flatten(1).T.reshape(x.shape)),
    ("across the batch", lambda x: (torch.ones(len(x), len(x)) @ x.flatten(1)).view(x.shape)),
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


def test_a_thread_that_is_reached_without_threading_is_found(problem):
    (model, x, y, _), questions, answers = problem, SimpleQueue(), SimpleQueue()

    def serve():
        while (images := questions.get()) is not None:
            answers.put(bool(images.max() > 1))

    threading.Thread(target=serve, daemon=True).start()
    with pytest.raises(rb.InputError, match="another thread"):
        rb.certify(Disguised(model, lambda net, x: net(questions.put(x) or x + answers.get())), x, y, eps=EPS)
    questions.put(None)


def test_an_error_while_recording_is_a_refusal():
    for tracing in (trace, trace_for_training):
        with pytest.raises(NoBoundsError, match="ZeroDivisionError"):
            tracing(lambda x: 1 / 0, torch.rand(2, 3))


def keeping(use):
    """A model that keeps its last images, and passes those and the new ones through `use`."""

    def forward(net, x):
        last, net.last = getattr(net, "last", x), x.clone()
        return net(use(net, last, x))

    return written(forward)


@pytest.mark.parametrize(
    ("cause", "use"),
    [
        ("kept from the call before", lambda net, last, x: x + (last.detach() - 1).relu()),
        ("leave torch", lambda net, last, x: -x if last is not x and last.max() > 1 else x),
        ("Sequential.calls", lambda net, last, x: setattr(net, "calls", getattr(net, "calls", 0) + 1) or x),
    ],
)
def test_a_model_that_reads_what_it_kept_is_refused(problem, cause, use):
    model, x, y, _ = problem
    with pytest.raises(rb.InputError, match=cause):
        rb.certify(keeping(use)(model), x, y, eps=EPS)


def test_a_plain_tensor_in_half_precision_matters_only_if_the_model_computes_in_it(problem):
    model, x, y, truth = problem
    model.zero = torch.zeros(1).half()
    assert rb.certify(model, x, y, eps=EPS).tolist() == truth.tolist()
    with pytest.raises(rb.InputError, match=r"computes in torch\.float16"):
        rb.certify(Disguised(model, lambda net, x: net(x.type_as(net.zero).float())), x, y, eps=EPS)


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
    "a look at the class": written(lambda net, x: typed(net(typed(x)))),
    "a deep copy": written(lambda net, x: net(copy.deepcopy(x.detach()) / 2 + x / 2)),
    "a check of metadata": written(lambda net, x: torch.ops.aten._assert_tensor_metadata(x) or net(x)),
    "features kept": keeping(lambda net, last, x: x),
    "a sparse weight": written(lambda net, x: net(F.linear(x.flatten(1), torch.eye(36).to_sparse_csr()))),
    "a sparse product": written(
        lambda net, x: net(torch.sparse.mm(torch.eye(36).to_sparse(), x.flatten(1).T).T)
    ),
    "rows in place": written(lambda net, x: net((x.view(-1, 6) @ IDENTITY).add_(1).sub_(1).view_as(x))),
    "einsum": written(lambda net, x: torch.einsum("bi,oi->bo", x.flatten(1), net[1].weight) + net[1].bias),
    "images in columns": written(lambda net, x: (net[1].weight @ x.flatten(1).T + net[1].bias[:, None]).T),
    "vectors": written(
        lambda net, x: torch.stack([x.flatten(1) @ row for row in net[1].weight], 1) + net[1].bias
    ),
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


@pytest.mark.parametrize("form", ["einsum", "images in columns", "vectors"])
def test_a_training_gets_the_gradients_of_each_form_of_a_product(problem, form):
    model, x, y, _ = problem
    found, threat = [], ThreatModel.parse(EPS)
    for one in (BOUNDED[form](model.requires_grad_()), nn.Sequential(model, nn.Hardtanh(-99, 99))):
        highest = margins_of(one, x, y, threat).high
        found.append([highest, *torch.autograd.grad(highest.sum(), model[1].weight)])
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_training_in_half_precision_passes_over_a_last_softmax(problem):
    model, x, y, _ = problem
    with torch.autocast("cpu", torch.bfloat16):
        found = [
            margins_of(one, x, y, ThreatModel.parse(EPS)).high
            for one in (model, nn.Sequential(model, nn.LogSoftmax(1)))
        ]
    torch.testing.assert_close(*found)


def test_no_table_has_a_row_and_a_column_for_each_class():
    """With 100,000 classes, one would take 40 GB."""
    model, x = nn.Sequential(nn.Flatten(), nn.Linear(4, 100_000)), torch.rand(2, 1, 2, 2)
    model[1].bias.data[7] = 10
    assert rb.certify(model, x, torch.tensor([7, 7]), eps=EPS).all()
