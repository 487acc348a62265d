"""However a model is written, it gets the verdict of the linear model inside it, and is left as it was."""

import copy
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import robustbench_nas as rb
from benchmarks.disguises import Disguised
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.built_in.digits import Digits
from robustbench_nas.models.probing import count_classes, misfit
from tests.attacks.linear import best_margins, linear_problem

EPS = 0.05
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")


@dataclass
class Output:
    features: torch.Tensor
    scores: torch.Tensor


class Normed(nn.Sequential):
    """In train mode its answers are wrong."""

    def __init__(self, model):
        super().__init__(nn.Dropout(0.9), model)


class Loop(Normed):
    def train(self, epochs):
        self[1][1].weight.data.zero_()


class Silent(Normed):
    def train(self, mode=True):
        super().train(mode)


class Refusing(Normed):
    def train(self, mode=True):
        raise NotImplementedError


class Listed(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.members = [Normed(model)]

    def forward(self, x):
        return self.members[0](x)


def lead(model, x):
    return model(x)[:, 1] - model(x)[:, 0]


def own_gradient(of_weights):
    def forward(model, x):
        with torch.enable_grad():
            wanted = model[1].bias if of_weights else x.requires_grad_()
            logits = model(x)
            torch.autograd.grad(logits.square().sum(), wanted)
        return logits

    return forward


def written(forward):
    return lambda model, x: Disguised(model, forward)


FORMS = {
    "tuple": written(lambda model, x: (model(x), None)),
    "features first": written(lambda model, x: (x.flatten(1), model(x))),
    "decision first": written(lambda model, x: [model(x).argmax(1), model(x)]),
    "mapping": written(lambda model, x: {"loss": x.sum(), "other": -model(x), "logits": model(x)}),
    "attribute": written(lambda model, x: SimpleNamespace(logits=model(x))),
    "dataclass": written(lambda model, x: Output(x.flatten(1), model(x))),
    "unflattened": written(lambda model, x: model(x)[:, :, None, None]),
    "squeezed": written(lambda model, x: model(x).squeeze()),
    "squeezed inside": written(lambda model, x: model(x).squeeze().log_softmax(1)),
    "one logit": written(lambda model, x: lead(model, x)[:, None]),
    "one logit, squeezed": written(lambda model, x: lead(model, x).squeeze()),
    "one probability": written(lambda model, x: lead(model, x).sigmoid()),
    "reject class": written(lambda model, x: F.pad(model(x), (0, 1), value=-100)),
    "one image at a time": written(lambda model, x: model(x.view(1, 1, 6, 6))),
    "five images at most": written(lambda model, x: model(x[:5].view_as(x))),
    "logits beside probabilities": written(lambda model, x: (model(x).softmax(1), model(x))),
    "gradient of its weights": written(own_gradient(of_weights=True)),
    "gradient of its input": written(own_gradient(of_weights=False)),
    "casts to its dtype": lambda model, x: Disguised(model.double(), lambda model, x: model(x.double())),
    "train is a loop": lambda model, x: nn.Sequential(Loop(model)),
    "train returns nothing": lambda model, x: Silent(model),
    "train raises": lambda model, x: Refusing(model),
    "plain list": lambda model, x: Listed(model),
    "frozen": lambda model, x: torch.jit.freeze(torch.jit.script(model.eval())),
    "exported": lambda model, x: torch.export.export(model, (x[:5],)).module(),
}


@pytest.mark.parametrize(
    "form", [pytest.param(form, marks=[pytest.mark.slow] * (form == "exported")) for form in FORMS]
)
def test_each_form_gets_the_closed_form_verdict_and_stays_as_it_was(form):
    linear, x, y = linear_problem(2, count=17)
    truth = best_margins(linear, x, y, ThreatModel.parse(EPS)) <= 0
    model = FORMS[form](linear.requires_grad_(), x)

    def state():
        modes = [getattr(module, "training", False) for module in (*model.modules(), linear)]
        return modes, [(w.tolist(), w.dtype, w.requires_grad, w.grad) for w in linear.parameters()]

    before = state()
    result = rb.evaluate(model, x, y, eps=EPS, attacks=["fgsm"], batch_size=8)
    assert result.clean_accuracy == 1
    assert torch.equal(result.robust, truth)
    assert state() == before
    info = Digits.info.model_copy(update={"classes": 2, "height": 6, "width": 6})
    assert misfit(model, info, exact=False) is None


def test_training_needs_scores_of_the_right_count():
    linear, _, _ = linear_problem(11, shape=(1, 8, 8))
    info = Digits.info
    assert "11 classes, not 10" in misfit(linear, info)
    assert "11 classes, not 10" in misfit(FORMS["tuple"](linear, None), info)
    assert count_classes(FORMS["tuple"](linear, None), info) == 11
    assert "12 classes" in misfit(linear_problem(12, shape=(1, 8, 8))[0], info, exact=False)


def test_outputs_that_could_both_be_the_logits_are_refused():
    linear, x, y = linear_problem(3)
    with pytest.raises(rb.InputError, match=r"may be output\[0\] or output\[1\].*'logits'"):
        rb.evaluate(Disguised(linear, lambda m, x: (-m(x), m(x))), x, y, eps=EPS, attacks=["fgsm"])


def test_among_outputs_that_are_wider_than_the_labels_the_narrowest_is_taken_and_named():
    linear, x, y = linear_problem(3)
    result = rb.evaluate(FORMS["features first"](linear, x), x[y < 2], y[y < 2], eps=EPS, attacks=["fgsm"])
    assert result.clean_accuracy == 1
    assert [(w.code, "output[1], was" in w.message) for w in result.warnings] == [("several-outputs", True)]


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_model_never_gets_more_images_than_the_batch_size(batch_size, stored, tmp_path):
    linear, x, y = linear_problem(3, count=6)

    def rounding(model, x):
        if len(x) > batch_size:
            pytest.fail(f"It got {len(x)} images.")
        return model((x * 255).round() / 255).softmax(1)

    result = rb.evaluate(
        Disguised(linear, rounding),
        x,
        y,
        eps=EPS,
        attacks=["cascade:effort=0.02"],
        certify=True,
        mean=0,
        std=1,
        batch_size=batch_size,
        out=tmp_path if stored else None,
    )
    assert torch.equal(result.robust, best_margins(linear, x, y, ThreatModel.parse(EPS)) <= 0)


@pytest.mark.parametrize("casts", [False, True])
def test_half_precision_gives_its_clean_accuracy(casts):
    linear, x, y = linear_problem(3)
    half = copy.deepcopy(linear).half()
    model = Disguised(half, lambda model, x: model(x.half())) if casts else half
    assert rb.evaluate(model, x, y, eps=EPS, attacks=["fgsm"]).clean_accuracy == 1
    assert half[1].weight.dtype == torch.float16


def test_a_model_that_learns_while_it_answers_gets_its_weights_back():
    def learning(model, x):
        model[1].weight.data.mul_(1.001)
        return model(x)

    linear, x, y = linear_problem(2)
    before = linear[1].weight.clone()
    rb.evaluate(Disguised(linear, learning), x, y, eps=EPS, attacks=["fgsm"])
    assert torch.equal(linear[1].weight, before)


@pytest.mark.parametrize("failures", [range(1), range(1, 2), range(2, 3), range(4), range(10**6)], ids=str)
def test_a_devices_error_in_a_backward_pass_is_never_taken_for_a_missing_gradient(failures):
    passes = []

    def fail(_):
        passes.append(None)
        if len(passes) - 1 in failures:
            raise RuntimeError("the device is busy")

    def failing(model, x):
        logits = model(x)
        if logits.requires_grad:
            logits.register_hook(fail)
        return logits

    linear, x, y = linear_problem(2)
    with pytest.raises(RuntimeError, match="busy"):
        rb.evaluate(Disguised(linear, failing), x, y, eps=EPS, attacks=["fgsm"])


def test_a_graph_that_the_model_spoils_counts_as_having_no_gradient():
    linear, x, y = linear_problem(2)
    spoiled = Disguised(linear, lambda model, x: model(x.exp().add_(0).log()))
    result = rb.evaluate(spoiled, x, y, eps=EPS, attacks=["fgsm"], see_through=False)
    assert any(
        "inplace" in warning.message for warning in result.warnings if warning.code == "zero-gradients"
    )
