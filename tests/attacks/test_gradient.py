import pytest
import torch
import torchattacks
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import robustbench_nas as rb
from benchmarks.reference_models import reference_case
from robustbench_nas.attacks.ascent import ascend, loss_and_gradient
from robustbench_nas.attacks.gradient import BIM, FGSM, MIFGSM, PGD
from robustbench_nas.attacks.losses import cross_entropy, log_odds, margin
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.plugins.components import create, resolve
from tests.attacks.linear import best_margins, generator_for, linear_problem

LINF, L2 = ThreatModel.parse(0.05), ThreatModel.parse(0.3, "l2")
ITERATIVE = ["bim:steps=40", "mi-fgsm:steps=40", "pgd:steps=40", "cw", "apgd-ce", "apgd-t"]


def attack_named(text):
    return create("attacks", resolve("attacks", text))


def small_network():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 5)).eval()


@pytest.mark.parametrize(
    ("text", "threat"),
    [("fgsm", LINF), *((text, threat) for text in ITERATIVE for threat in (LINF, L2))],
    ids=str,
)
def test_attacks_reach_the_optimum_of_a_linear_model(text, threat):
    model, x, y = linear_problem(2)
    x_adv = attack_named(text)(model, x, y, threat, generator_for(x))
    assert threat.allows(x_adv, x).all()
    assert torch.allclose(margin(model(x_adv), y).double(), best_margins(model, x, y, threat), atol=2e-3)


def test_l2_fgsm_reaches_the_optimum_away_from_the_pixel_limits():
    model, x, y = linear_problem(2)
    x = 0.3 + 0.4 * x
    x_adv = FGSM()(model, x, y, L2, generator_for(x))
    assert torch.allclose(margin(model(x_adv), y).double(), best_margins(model, x, y, L2), atol=1e-4)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (FGSM(), lambda model: torchattacks.FGSM(model, eps=0.02)),
        (BIM(steps=7, step=0.005), lambda model: torchattacks.BIM(model, eps=0.02, alpha=0.005, steps=7)),
        (
            MIFGSM(steps=7, step=0.005, decay=0.5),
            lambda model: torchattacks.MIFGSM(model, eps=0.02, alpha=0.005, steps=7, decay=0.5),
        ),
    ],
)
def test_unbroken_images_end_where_torchattacks_ends(ours, theirs):
    model, (_, x, _) = small_network(), linear_problem(2)
    y = model(x).argmax(1)
    x_adv = ours(model, x, y, ThreatModel.parse(0.02), generator_for(x))
    unbroken = model(x_adv).argmax(1) == y
    assert unbroken.sum() > 20
    assert torch.allclose(x_adv[unbroken], theirs(model)(x, y)[unbroken], atol=1e-6)


@given(st.integers(0, 1000), st.integers(2, 12))
def test_log_odds_points_where_cross_entropy_does(seed, classes):
    model, x, y = linear_problem(classes, count=4, seed=seed)
    model, x = model.double(), x.double()
    ours, theirs = (loss_and_gradient(lambda z, f=f: f(model(z), y), x)[1] for f in (log_odds, cross_entropy))
    assert torch.allclose(L2.steepest(ours), L2.steepest(theirs), atol=1e-4)


def test_a_misclassified_iterate_is_kept_when_later_steps_leave_it():
    class Bump(nn.Module):
        def forward(self, x):
            return torch.cat([torch.zeros(len(x), 1), 0.01 - (x.flatten(1) - 0.6).abs()], 1)

    x, y, threat = torch.full((1, 1, 1, 1), 0.495), torch.tensor([0]), ThreatModel.parse(0.3)
    assert BIM(steps=2, step=0.1)(Bump(), x, y, threat, generator_for(x)).item() == pytest.approx(0.595)


def test_restarts_only_add_broken_images():
    model, x, y = linear_problem(10, count=200)
    once, often = (
        model(PGD(steps=1, step=0.02, restarts=restarts)(model, x, y, LINF, generator_for(x))).argmax(1) != y
        for restarts in (1, 5)
    )
    assert (often >= once).all()
    assert often.sum() > once.sum()


@pytest.mark.parametrize("threat", [LINF, L2], ids=str)
@pytest.mark.parametrize("factor", [0.0, float("nan")])
def test_useless_gradients_leave_the_image_where_it_is(threat, factor):
    _, x, _ = linear_problem(2)
    x_adv = ascend(lambda z: (factor * z).flatten(1).sum(1), x, x, threat, steps=3, step=0.01, momentum=1.0)
    assert torch.equal(x_adv, x)


def test_ascent_gives_weights_no_gradient_and_works_without_grad_mode():
    model, (_, x, y) = small_network(), linear_problem(5)
    with torch.no_grad():
        x_adv = ascend(lambda z: cross_entropy(model(z), y), x, x, LINF, steps=2, step=0.01)
    assert (cross_entropy(model(x_adv), y) > cross_entropy(model(x), y)).all()
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.parametrize(
    ("attack", "codes"),
    [(BIM(steps=10, step=0.01), ["short-reach"]), (MIFGSM(steps=10, step=0.03), []), (PGD(steps=2), [])],
)
def test_steps_that_cannot_reach_eps_give_a_warning(attack, codes):
    assert [warning.code for warning in attack.warnings_about(ThreatModel.parse(0.3))] == codes


@pytest.mark.slow
def test_the_fast_checkpoint_keeps_as_many_images_as_under_torchattacks(data_dir):
    ranges = {
        "fgsm": (932, 937),
        "bim:steps=40,step=0.01": (890, 897),
        "mi-fgsm:steps=10,step=0.03": (898, 905),
        "pgd:steps=40,step=0.01": (893, 912),
    }
    result = rb.evaluate(*reference_case("fast", data_dir, 1000), eps=0.3, attacks=list(ranges))
    left = {attack: round(1000 * accuracy) for attack, accuracy in result.attack_accuracy.items()}
    print(left)
    assert all(low <= left[attack] <= high for attack, (low, high) in ranges.items()), left
