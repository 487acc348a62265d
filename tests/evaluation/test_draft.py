"""Attacks may follow the model in bf16. This CPU may only emulate that, which changes the speed alone."""

import pytest
import torch
from torch import nn

import robustbench_nas as rb
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.evaluation import session
from robustbench_nas.evaluation.draft import checked_draft
from tests.attacks.linear import best_margins, linear_problem


class Rounds(nn.Module):
    """It notes the precision of each call, and in bf16 favours the wrong class by `bias`."""

    def __init__(self, model, bias=0.0):
        super().__init__()
        self.model, self.bias, calls = model, bias, []
        self.note = lambda size, is_rough: calls.append((size, is_rough))
        self.images = lambda rough: sum(size for size, is_rough in calls if is_rough == rough)

    def forward(self, x):
        logits = self.model(x)
        is_rough = logits.dtype == torch.bfloat16
        self.note(len(x), is_rough)
        return logits + torch.tensor([0, self.bias * is_rough]) if self.bias else logits


@pytest.mark.parametrize("attack", ["cascade", "pgd", "cw", "apgd-t"])
@pytest.mark.parametrize("bias", [0, 0.01, -0.01])
def test_the_robust_images_are_the_exact_ones_however_the_draft_errs(attack, bias):
    model, x, y = linear_problem(2, count=1000)
    expected, watched = best_margins(model, x, y, ThreatModel.parse(0.03)) <= 0, Rounds(model, bias)
    result = rb.evaluate(watched, x, y, eps=0.03, attacks=[f"{attack}:precision=bf16"])
    assert torch.equal(result.robust, expected)
    assert watched.images(rough=True) > 3 * len(x)


@pytest.mark.parametrize(
    ("attack", "has_bf16", "drafts"),
    [
        ("pgd", True, True),
        ("pgd", False, False),
        ("pgd:precision=fp32", True, False),
        ("square:queries=9", True, False),
    ],
)
def test_by_default_gradient_attacks_draft_where_the_hardware_has_bf16(attack, has_bf16, drafts, monkeypatch):
    monkeypatch.setattr(session, "uses_bf16", lambda precision, _: precision == "auto" and has_bf16)
    model, x, y = linear_problem(3, count=100)
    rb.evaluate(watched := Rounds(model), x, y, eps=0.03, attacks=[attack])
    assert bool(watched.images(rough=True)) == drafts


def test_a_draft_is_not_followed_if_its_rounding_is_as_large_as_the_attack():
    model, x, _ = linear_problem(3, count=4)
    assert checked_draft(model, x, ThreatModel.parse(0.03))
    assert checked_draft(model, x, ThreatModel.parse(1e-5)) is None


def test_a_model_that_fails_in_bf16_is_attacked_in_float32():
    model, x, y = linear_problem(3, count=100)
    model.register_forward_hook(lambda _, __, logits: logits.detach().numpy().size and logits)
    expected = best_margins(model, x, y, ThreatModel.parse(0.03)) <= 0
    assert torch.equal(
        rb.evaluate(model, x, y, eps=0.03, attacks=["cascade:precision=bf16"]).robust, expected
    )


def test_a_model_without_gradients_is_attacked_as_if_no_draft_were_asked_for():
    model, x, y = linear_problem(3, count=20)
    model.register_forward_hook(lambda _, __, logits: logits.detach())
    plain, asked = (
        rb.evaluate(model, x, y, eps=0.03, attacks=[f"pgd:precision={precision}"], see_through=False)
        for precision in ("fp32", "bf16")
    )
    assert torch.equal(asked.robust, plain.robust)
