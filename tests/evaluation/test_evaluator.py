import copy
import random
import weakref
from contextlib import ExitStack
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import robustbench_nas as rb
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.verdict import compare_outcomes
from robustbench_nas.data.images import TensorImages
from robustbench_nas.evaluation import evaluator
from robustbench_nas.evaluation.batching import pools
from robustbench_nas.evaluation.session import Conditions, opened
from robustbench_nas.plugins.components import resolve
from tests.attacks.linear import best_margins, linear_problem
from tests.evaluation.test_masking import Masked, reversed_gradient

THREAT = ThreatModel.parse(0.05)
CPU = torch.device("cpu")
QUICK = [
    "fgsm",
    "pgd:steps=3",
    "apgd-ce:steps=3",
    "apgd-t:steps=3",
    "square:queries=5",
    "cascade:effort=0.02",
]


def outcome_of(model, images, attack, source=None, batch_size=None, see_through=True, **extras):
    conditions = Conditions(seed=0, device=CPU, batch_size=batch_size, see_through=see_through)
    with ExitStack() as stack:
        session = stack.enter_context(opened(model, images, THREAT, conditions))
        other = source and stack.enter_context(opened(source, images, THREAT, conditions))
        return evaluator.attack_in(session, attack, evaluator.Extras(source=other, **extras)).outcome


def run(model, x, y, attack="pgd", **options):
    return outcome_of(model, TensorImages(x, y), resolve("attacks", attack), **options)


@pytest.fixture
def run_plugin(monkeypatch):
    def run_plugin(attack, model, x, y):
        monkeypatch.setattr(evaluator, "create", lambda *_: attack)
        return outcome_of(model, TensorImages(x, y), Component(name="mine"))

    return run_plugin


def robust_mask(model, x, y):
    return sum(1 << int(row) for row in (best_margins(model, x, y, THREAT) <= 0).nonzero())


def test_a_plugin_attack_is_a_plain_function(run_plugin):
    def fgsm(model, x, y, threat, generator):
        x.requires_grad_()
        nn.functional.cross_entropy(model(x), y).backward()
        return threat.project(x + threat.eps * x.grad.sign(), x)

    model, x, y = linear_problem(2)
    outcome = run_plugin(fgsm, model, x, y)
    assert (outcome.family, outcome.mask) == ("other", robust_mask(model, x, y))


@pytest.mark.parametrize(
    "attack",
    [
        lambda model, x, *_: (x + 0.051).clamp(0, 1),
        lambda model, x, *_: x + 0.01,
        lambda model, x, *_: x.add_(0.5).clamp_(0, 1),
        lambda model, x, *_: x * torch.nan,
        lambda model, x, *_: x[:1],
        lambda model, x, *_: (x, None),
    ],
    ids=["ball", "range", "in place", "nan", "shape", "type"],
)
def test_an_attack_that_breaks_the_rules_fails_by_name(run_plugin, attack):
    model, x, y = linear_problem(2)
    original = x.clone()
    with pytest.raises(PluginError, match="The attack 'mine' returned"):
        run_plugin(attack, model, x, y)
    assert torch.equal(x, original)


def test_an_attack_cannot_win_by_changing_labels_or_modes(run_plugin):
    def meddle(model, x, y, *_):
        model.train()
        y.zero_()
        return x

    model, x, y = linear_problem(3)
    assert run_plugin(meddle, nn.Sequential(nn.Dropout(0.9), model), x, y).accuracy == 1


def test_an_image_that_is_wrong_when_clean_is_never_robust():
    model, x, y = linear_problem(2)
    result = rb.evaluate(model, x, 1 - y, eps=0.05, attacks=QUICK)
    assert result.clean_accuracy == result.robust_accuracy == 0
    assert set(result.attack_accuracy.values()) == {0}


@pytest.mark.parametrize(
    "attack", ["cascade:effort=0.02", "torchattacks:APGD", "torchattacks:Square,n_queries=3"]
)
def test_the_model_and_the_global_generators_are_left_as_they_were(attack):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            return x

    linear, x, _ = linear_problem(4)
    model = nn.Sequential(nn.BatchNorm2d(1), nn.BatchNorm2d(1).eval(), nn.Dropout(), Counter(), linear)
    model[1].weight.requires_grad_(False)
    y = copy.deepcopy(model).eval()(x).argmax(1)
    model.double()

    def state():
        return (
            [(name, value.dtype, value.tolist()) for name, value in model.state_dict().items()],
            [module.training for module in model.modules()],
            [(weight.requires_grad, weight.grad) for weight in model.parameters()],
            (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        )

    before = state()
    result = rb.evaluate(model, x, y, eps=0.05, attacks=[attack])
    assert state() == before
    assert result.clean_accuracy == 1
    assert result.warnings == []


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_torchscript_model_works():
    model, x, y = linear_problem(2)
    scripted = torch.jit.script(nn.Sequential(nn.BatchNorm2d(1, eps=1e-12), model))
    result = rb.evaluate(scripted, x, y, eps=0.05, attacks=["fgsm"])
    assert torch.equal(result.robust, best_margins(model, x, y, THREAT) <= 0)
    assert scripted.training


def test_the_model_is_restored_after_an_error():
    model = nn.Sequential(nn.Flatten(), nn.Linear(5, 2))
    with pytest.raises(rb.InputError, match="cannot take a batch of shape"):
        rb.evaluate(model, *linear_problem(2)[1:], eps=0.1)
    assert model.training
    assert model[1].weight.requires_grad


def test_verdicts_are_in_float32_whatever_the_caller_has_set(request):
    seen = set()

    def spy(model, x):
        logits = model(x)
        seen.add(
            (
                logits.dtype,
                torch.backends.cuda.matmul.fp32_precision,
                torch.backends.cudnn.conv.fp32_precision,
            )
        )
        return logits

    model, x, y = linear_problem(2)
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with torch.inference_mode(), torch.autocast("cpu"):
        result = rb.evaluate(
            Masked(model, spy), x.clone(), y.clone(), eps=0.05, attacks=["pgd:precision=fp32"]
        )
    assert seen == {(torch.float32, "ieee", "ieee")}
    assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.equal(result.robust, best_margins(model, x, y, THREAT) <= 0)


def test_a_lazy_layer_without_weights_is_refused():
    _, x, y = linear_problem(2)
    with pytest.raises(rb.InputError, match="lazy layers"):
        rb.evaluate(torch.nn.Sequential(torch.nn.Flatten(), torch.nn.LazyLinear(10)), x, y, eps=0.05)


@pytest.mark.parametrize(("count", "shape"), [(1, (1, 6, 6)), (5, (3, 7, 4)), (5, (2, 1, 9))])
@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_one_image_a_last_batch_of_one_and_odd_sizes_work(count, shape, norm):
    model, x, y = linear_problem(2, count, shape)
    result = rb.evaluate(model, x, y, eps=0.1, norm=norm, attacks=QUICK, batch_size=2)
    assert torch.equal(result.robust, best_margins(model, x, y, ThreatModel.parse(0.1, norm)) <= 0)


def test_eps_zero_leaves_the_clean_accuracy():
    result = rb.evaluate(*linear_problem(3), eps=0, attacks=QUICK)
    assert (result.robust_accuracy, result.warnings) == (1, [])


def test_uint8_arrays_fractions_and_normalisation_give_the_plain_verdict():
    model, x, _ = linear_problem(2)
    pixels = (x * 255).round().byte()
    x = pixels / 255
    y = model(x).argmax(1)
    in_place = Masked(model, lambda model, x: model(x.mul_(0.25).add_(0.5)))
    result = rb.evaluate(in_place, pixels.numpy(), y.numpy(), eps="8/255", attacks="pgd", mean=0.5, std=0.25)
    assert torch.equal(result.robust, best_margins(model, x, y, ThreatModel.parse(8 / 255)) <= 0)


def test_rounding_error_in_pixels_is_accepted():
    model, x, y = linear_problem(2)
    assert rb.evaluate(model, x - 3e-8, y, eps=0.05, attacks=["fgsm"]).clean_accuracy == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, x, y: {"images": (x - 0.5) / 0.25}, "from -2 to 2.*mean= and std="),
        (lambda model, x, y: {"images": x * 255}, "from 0 to 255"),
        (lambda model, x, y: {"images": x[:0], "labels": y[:0]}, "no images"),
        (lambda model, x, y: {"labels": y + 1}, "only 2 outputs"),
        (lambda model, x, y: {"eps": 8}, "8/255"),
        (lambda model, x, y: {"attacks": ["casade"]}, "Did you mean 'cascade'"),
        (lambda model, x, y: {"attacks": []}, "at least one attack"),
        (lambda model, x, y: {"attacks": ["pgd:steps=0"]}, "steps=0"),
        (lambda model, x, y: {"batch_size": 0}, "batch size"),
        (lambda model, x, y: {"seed": 0.5}, "seed"),
        (lambda model, x, y: {"device": "tpu"}, "Unknown device"),
        (lambda model, x, y: {"model": model.forward}, "torch.nn.Module"),
        (
            lambda model, x, y: {"model": Masked(model, lambda m, x: (x, None))},
            r"returns shape \(2, 1, 6, 6\)",
        ),
        (lambda model, x, y: {"model": Masked(model, lambda m, x: "cat")}, "returns a str"),
        (lambda model, x, y: {"labels": None}, "Give the labels"),
        (lambda model, x, y: {"attacks": [3]}, "a name or something to call"),
        (lambda model, x, y: {"see_through": model}, "as stand_in"),
        (lambda model, x, y: {"see_through": False, "stand_in": model}, "leave see-through on"),
    ],
)
def test_bad_input_is_refused_with_its_hint(change, message):
    model, x, y = linear_problem(2)
    with pytest.raises(rb.InputError, match=message):
        rb.evaluate(**{"model": model, "images": x, "labels": y, "eps": 0.1} | change(model, x, y))


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
def test_out_of_memory_halves_the_batch_and_changes_no_verdict(error):
    def small_memory(model, x):
        if len(x) > (3 if x.requires_grad else 10):
            raise error
        return model(x)

    model, x, y = linear_problem(5, count=30)
    attacks = ["pgd:steps=1,step=0.01", "cascade:effort=0.02"]
    tight, roomy = (
        rb.evaluate(m, x, y, eps=0.05, attacks=attacks) for m in (Masked(model, small_memory), model)
    )
    assert tight.attack_accuracy == roomy.attack_accuracy
    assert torch.equal(tight.robust, roomy.robust)


def test_a_model_that_never_fits_ends_with_its_error():
    def no_memory(model, x):
        raise torch.OutOfMemoryError("CUDA")

    model, x, y = linear_problem(2)
    with pytest.raises(torch.OutOfMemoryError):
        run(Masked(model, no_memory), x, y)


def test_only_one_pool_of_images_is_held_at_a_time():
    batches, held = [], []

    class Watched(TensorImages):
        def batch(self, rows, device):
            batches.append(weakref.ref(batch := super().batch(rows, device)))
            held.append(sum(len(alive) for ref in batches if (alive := ref()) is not None))
            return batch

    model, x, y = linear_problem(2, count=6000)
    shares = []
    attack = resolve("attacks", "fgsm")
    outcome = outcome_of(model, Watched(x, y), attack, progress=shares.append)
    assert outcome.mask == robust_mask(model, x, y)
    assert max(held) <= 2100  # the next pool is read while the last is still there
    assert all(before <= after for before, after in pairwise(shares))
    assert shares[-1] == 1


def test_pools_of_large_images_are_small():
    assert max(len(rows) for rows in pools(50_000, torch.Size([3, 224, 224]))) == 111


def test_transfer_makes_images_on_the_source_and_judges_them_on_the_model():
    source, x, y = linear_problem(2, count=200)
    masked = Masked(source, reversed_gradient)
    transfer = run(masked, x, y, source=source)
    assert (transfer.family, transfer.mask) == ("transfer", robust_mask(source, x, y))
    assert [
        warning.code for warning in compare_outcomes([run(masked, x, y, see_through=False), transfer])
    ] == ["transfer-wins"]


def test_the_receiver_gets_exactly_the_broken_images():
    model, x, y = linear_problem(3)
    received = []
    outcome = run(model, x, y, receive=lambda *pair: received.append(pair))
    ((rows, x_adv, broken),) = received
    rows, x_adv = rows[broken], x_adv[broken]
    assert rows.tolist() == [row for row in range(len(x)) if not outcome.mask >> row & 1]
    assert (model(x_adv).argmax(1) != y[rows]).all()


@pytest.mark.cuda
def test_cuda_gives_the_cpus_verdict_and_gives_the_model_back():
    model, x, y = linear_problem(10, count=200)
    result = rb.evaluate(model, x, y, eps=0.05, attacks=[*QUICK, "cascade"], device="cuda")
    assert torch.equal(result.robust, best_margins(model, x, y, THREAT) <= 0)
    assert model[1].weight.device == CPU


def test_attacks_are_names_functions_or_files(tmp_path):
    def nothing(model, x, y, threat, generator):
        return x

    (tmp_path / "mine.py").write_text("from robustbench_nas.attacks.gradient import FGSM\nstep = FGSM()\n")
    model, x, y = linear_problem(2)
    in_file = f"{tmp_path / 'mine.py'}:step"
    result = rb.evaluate(model, x, y, eps=0.05, attacks=[nothing, partial(nothing), in_file])
    truth = robust_mask(model, x, y).bit_count() / len(x)
    assert result.attack_accuracy == {"nothing": 1, "nothing_2": 1, in_file: truth}
    assert rb.evaluate(model, x, y, eps=0.05, attacks=nothing).robust_accuracy == 1


@pytest.mark.parametrize(
    "wrap", [lambda data: data, partial(DataLoader, batch_size=7)], ids=["set", "loader"]
)
def test_a_dataset_or_loader_brings_its_labels(wrap):
    model, x, y = linear_problem(2)
    result = rb.evaluate(model, wrap(TensorDataset(x, y)), eps=0.05, attacks=["fgsm"])
    assert torch.equal(result.robust, best_margins(model, x, y, THREAT) <= 0)
