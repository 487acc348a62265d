import pytest
import torch
from torch import nn

import robustbench_nas as rb
from benchmarks.disguises import DISGUISES, Disguised
from benchmarks.reference_models import reference_case
from tests.attacks.linear import linear_problem, true_distances

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize(("classes", "shape"), [(2, (1, 6, 6)), (10, (3, 5, 5)), (20, (1, 8, 8))])
def test_on_linear_models_distances_are_within_two_percent_and_never_below_the_truth(norm, classes, shape):
    model, x, y = linear_problem(classes, count=30, shape=shape, seed=classes)
    ratio = rb.distances(model, x, y, norm=norm) / true_distances(model, x, y, norm)
    assert ratio.min() >= 1
    assert ratio.max() <= 1.02


@pytest.mark.parametrize("attack", ["cascade", "fgsm"])
def test_on_linear_models_the_l1_verdicts_are_the_closed_form_ones(attack):
    model, x, y = linear_problem(10 if attack == "cascade" else 2)
    truth = true_distances(model, x, y, "l1")
    eps = float(truth.quantile(0.5))
    assert torch.equal(rb.evaluate(model, x, y, eps=eps, norm="l1", attacks=attack).robust, truth > eps)


def test_a_wrong_image_has_the_distance_zero_and_an_unbreakable_one_infinity():
    model, x, _ = linear_problem(3, count=6)
    model[1].bias[0] = 1000
    found = rb.distances(model, x, torch.tensor([0, 1, 2, 0, 1, 2]))
    assert found.tolist() == [torch.inf, 0, 0] * 2


@pytest.mark.parametrize("disguise", ["one-hot", "NumPy"])
def test_distances_see_through_a_mask(disguise):
    model, x, y = linear_problem(3, count=20)
    found = rb.distances(Disguised(model, DISGUISES[disguise]), x, y)
    assert found.tolist() == pytest.approx(true_distances(model, x, y, "linf").tolist(), rel=0.02)


def test_without_gradients_a_distance_is_still_found_and_still_true():
    model, x, y = linear_problem(3, count=12)
    with pytest.warns(match="zero-gradients"):
        found = rb.distances(Disguised(model, DISGUISES["detach"]), x, y, see_through=False)
    ratio = found / true_distances(model, x, y, "linf")
    assert ratio.min() >= 1
    assert ratio.median() < 1.5


def test_an_unknown_norm_is_refused():
    with pytest.raises(rb.InputError, match="Choose from: linf, l2, l1"):
        rb.distances(nn.Flatten(), torch.zeros(1, 1, 2, 2), torch.zeros(1), norm="l3")


@pytest.mark.slow
def test_on_a_published_checkpoint_the_curve_is_the_cascades(data_dir):
    model, x, y = reference_case("resnet2b", data_dir, 200)
    found = rb.distances(model, x, y)
    for eps in (2 / 255, 6 / 255):
        assert abs(int((found > eps).sum()) - int(rb.evaluate(model, x, y, eps=eps).robust.sum())) <= 2
