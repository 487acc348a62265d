import sys

import pyautoattack
import pytest
import torch
import torchattacks
from torch import nn

import robustbench_nas as rb
from robustbench_nas.attacks.adapters.autoattack import AutoAttack
from robustbench_nas.attacks.adapters.torchattacks import _catalogue
from robustbench_nas.core.threat import ThreatModel
from tests.attacks.linear import best_margins, generator_for, linear_problem

LINF = ThreatModel.parse(0.05)
QUICK = {
    "square": "n_queries=20",
    "eaden": "binary_search_steps=1,max_iterations=10",
    "eadl1": "binary_search_steps=1,max_iterations=10",
    "pixle": "restarts=1",
    "onepixel": "steps=1",
    "tifgsm": "len_kernel=3",
}


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(_catalogue().keys() - {"autoattack"}))
def test_every_attack_of_torchattacks_runs_within_the_ball(name):
    model, x, y = linear_problem(10, count=3, shape=(3, 10, 10))
    threat = ThreatModel.parse(0.01, "l2" if name.endswith("l2") else "linf")
    attack = f"torchattacks:{name},{QUICK.get(name, '')}"
    result = rb.evaluate(model, x, y, eps=threat.eps, norm=threat.norm, attacks=[attack])
    assert (result.robust >= (best_margins(model, x, y, threat) <= 0)).all()


@pytest.mark.parametrize("name", ["PGD", "BIM", "MIFGSM", "FGSM", "APGD,loss=dlr", "APGDT"])
def test_torchattacks_gets_our_eps_and_a_step_that_reaches_it(name):
    model, x, y = linear_problem(2)
    result = rb.evaluate(model, x, y, eps=0.1, attacks=[f"torchattacks:{name}"])
    assert torch.equal(result.robust, best_margins(model, x, y, ThreatModel.parse(0.1)) <= 0)
    assert result.warnings == []


@pytest.mark.parametrize(
    ("attack", "norm", "message"),
    [
        ("AutoAttack", "linf", "10 steps where the original takes 100"),
        ("PDG", "linf", "no attack 'PDG'"),
        ("PGD,step=3", "linf", "Did you mean 'steps'"),
        ("PGD,steps=0", "linf", "at least 1"),
        ("PGD,alpha=big", "linf", "must be a number"),
        ("PGD,eps=0.5", "linf", "rbnas sets 'eps'"),
        ("PGD", "l2", "works in linf alone"),
        ("PGDL2", "linf", "works in l2 alone"),
    ],
)
def test_what_torchattacks_cannot_do_honestly_is_refused(attack, norm, message):
    with pytest.raises(rb.InputError, match=message):
        rb.evaluate(*linear_problem(2), eps=0.1, norm=norm, attacks=[f"torchattacks:{attack}"])


@pytest.mark.parametrize(
    ("attack", "code"), [("DeepFool,steps=2", "unbounded-attack"), ("BIM,steps=2,alpha=0.01", "short-reach")]
)
def test_weak_attacks_of_torchattacks_say_so(attack, code):
    result = rb.evaluate(*linear_problem(2), eps=0.1, attacks=[f"torchattacks:{attack}"])
    assert [warning.code for warning in result.warnings] == [code]


def test_a_missing_torchattacks_names_the_hint(monkeypatch):
    monkeypatch.setitem(sys.modules, torchattacks.__name__, None)
    with pytest.raises(rb.InputError, match="pip install"):
        rb.evaluate(*linear_problem(2), eps=0.1, attacks=["torchattacks:PGD"])


@pytest.mark.parametrize("norm", ["linf", "l2"])
def test_dividing_by_a_zero_gradient_breaks_no_image(norm):
    class Rounding(nn.Sequential):
        def forward(self, x):
            return super().forward(x.round())

    model, x, _ = linear_problem(3)
    model, x = Rounding(model), x.round()
    attack = "torchattacks:MIFGSM" if norm == "linf" else "torchattacks:DeepFool,steps=2"
    result = rb.evaluate(model, x, model(x).argmax(1), eps=0.1, norm=norm, attacks=[attack])
    assert result.robust.all()
    assert "zero-gradients" in [warning.code for warning in result.warnings]


@pytest.mark.slow
@pytest.mark.parametrize(("classes", "norm", "eps"), [(2, "linf", 0.05), (3, "l2", 0.3)])
def test_autoattack_works_with_few_classes(classes, norm, eps):
    model, x, y = linear_problem(classes, count=20)
    result = rb.evaluate(model, x, y, eps=eps, norm=norm, attacks=["autoattack"])
    assert torch.equal(result.robust, best_margins(model, x, y, ThreatModel.parse(eps, norm)) <= 0)


@pytest.mark.slow
def test_autoattack_returns_the_originals_images():
    model, x, y = linear_problem(10, count=20)
    original = pyautoattack.AutoAttack(model, eps=LINF.eps, seed=7).run_standard_evaluation(x, y)[0]
    assert torch.equal(AutoAttack()(model, x, y, LINF, generator_for(x, seed=7)), original)
    assert not torch.equal(original, x)


def test_autoattack_refuses_images_too_small_for_it():
    with pytest.raises(rb.InputError, match="at least 5 pixels"):
        rb.evaluate(*linear_problem(2, shape=(1, 3, 3)), eps=0.1, norm="l2", attacks=["autoattack"])
