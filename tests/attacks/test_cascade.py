import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import robustbench_nas as rb
from benchmarks.reference_models import reference_case
from robustbench_nas.attacks.cascade import sizing
from robustbench_nas.attacks.cascade.attack import Cascade
from robustbench_nas.attacks.cascade.averaging import Averaging
from robustbench_nas.attacks.cascade.boundary import walk_boundary
from robustbench_nas.attacks.cascade.climbing import BOLD, Climb
from robustbench_nas.attacks.protocol import Pool
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.evaluation.model_under_test import ModelUnderTest, Traits
from tests.attacks.linear import best_margins, generator_for, linear_problem

LINF, L2 = ThreatModel.parse(0.03), ThreatModel.parse(0.15, "l2")


class Counting(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.sizes = model, []

    def forward(self, x):
        self.sizes.append(len(x))
        return self.model(x)


@pytest.mark.parametrize("threat", [LINF, L2], ids=str)
@pytest.mark.parametrize("classes", [2, 3, 20])
def test_on_linear_models_the_robust_images_are_the_closed_form_ones(classes, threat):
    model, x, y = linear_problem(classes, count=300)
    expected = best_margins(model, x, y, threat) <= 0
    result = rb.evaluate(model, x, y, eps=threat.eps, norm=threat.norm, attacks=["pgd", "cascade"])
    assert 30 < expected.sum() < 270
    assert torch.equal(result.robust, expected)
    assert result.attack_accuracy["cascade"] == result.robust_accuracy
    assert result.warnings == []


@pytest.mark.parametrize("threat", [LINF, L2], ids=str)
def test_a_class_that_looks_least_likely_is_still_tried(threat):
    layer = nn.Linear(4, 20).requires_grad_(False)
    layer.weight.zero_()[19] = 200
    layer.bias.copy_(-torch.arange(20.0))[19] -= 400
    x, y = torch.full((3, 1, 2, 2), 0.5), torch.zeros(3, dtype=torch.long)
    model = nn.Sequential(nn.Flatten(), layer)
    assert (model(Cascade()(model, x, y, threat, generator_for(x))).argmax(1) == 19).all()


def test_more_classes_are_surveyed_for_as_long_as_they_break_images():
    class OneWayOut(nn.Module):
        """Class k is k-th likeliest. It can win only in an image whose pixel k can rise above 0.5."""

        def forward(self, x):
            pixels = x.flatten(1)
            return 1e6 * (pixels - 0.5) * (pixels > 0.4) - torch.arange(64.0)

    x = 0.5 * torch.eye(64)[[3, 20, 40, 60]].view(4, 1, 8, 8)
    y = torch.zeros(4, dtype=torch.long)
    x_adv = Cascade(effort=0.2)(OneWayOut(), x, y, LINF, generator_for(x))
    assert OneWayOut()(x_adv).argmax(1).tolist() == [3, 20, 40, 60]


@settings(max_examples=10)
@given(st.integers(1, 5), st.integers(2, 5), st.tuples(*[st.integers(1, 5)] * 3), st.sampled_from([LINF, L2]))
def test_any_count_and_shape_gives_allowed_images(count, classes, shape, threat):
    model, x, y = linear_problem(classes, count, shape)
    assert threat.allows(Cascade(effort=0.02)(model, x, y, threat, generator_for(x)), x).all()


def test_the_batch_size_bounds_each_pass_and_changes_no_verdict():
    model, x, y = linear_problem(5, count=40)
    counting = Counting(model)
    small, large = (
        Cascade(effort=0.1).attack_pool(Pool(tested, x, y, LINF, generator_for(x), size)).x_adv
        for tested, size in ((counting, 7), (model, 1000))
    )
    assert max(counting.sizes) == 7
    assert torch.equal(model(small).argmax(1) == y, model(large).argmax(1) == y)


@pytest.mark.slow
def test_a_sound_model_costs_few_passes_and_effort_scales_them():
    model, x, y = linear_problem(10, count=1000, shape=(1, 16, 16))
    threat, passes = ThreatModel.parse(0.005), {}
    for effort in (0.2, 1, 3):
        counting = Counting(model)
        Cascade(effort=effort)(counting, x, y, threat, generator_for(x))
        passes[effort] = sum(counting.sizes) / len(x)
    assert passes[1] < 40  # AutoAttack spends about 7,000 on each image that survives
    assert passes[0.2] < 0.9 * passes[1]  # The screening takes one gradient for each pair in any case.
    assert passes[3] > 1.5 * passes[1]


def test_the_boundary_walk_finds_the_nearest_point_of_a_half_space():
    model, x, y = linear_problem(2)
    sign = 1 - 2 * y

    def lead(z):
        return sign * (model(z)[:, 1] - model(z)[:, 0])

    found = lead(walk_boundary(Climb(lead, lead, x, x, L2, None, 50, BOLD))) > 0
    possible = best_margins(model, x, y, L2) > 0
    assert (found <= possible).all()
    assert found.sum() >= 0.8 * possible.sum() > 0


def survivors(name, data_dir, count, eps, norm="linf"):
    result = rb.evaluate(*reference_case(name, data_dir, count), eps=eps, norm=norm)
    return int(result.robust.sum()), [warning.code for warning in result.warnings]


@pytest.mark.slow
def test_the_fast_checkpoint_falls_as_far_as_under_autoattack_with_a_mild_warning(data_dir):
    left, codes = survivors("fast", data_dir, 1000, 0.3)
    assert 770 <= left <= 797 + 2
    assert codes == ["gradient-masking"]


@pytest.mark.slow
def test_resnet2b_falls_as_far_as_under_autoattack_with_no_warning(data_dir):
    left, codes = survivors("resnet2b", data_dir, 1000, "2/255")
    assert 540 <= left <= 550 + 2
    assert codes == []


@pytest.mark.slow
def test_in_l2_the_cascade_finds_the_ways_out_that_ascent_misses(data_dir):
    model, x, y = reference_case("fast", data_dir, 50)
    result = rb.evaluate(model, x, y, eps=2, norm="l2", attacks=["apgd-ce", "cascade:effort=0.6"])
    assert result.attack_accuracy["apgd-ce"] > 0.5
    assert result.robust_accuracy < 0.2
    assert "pgd-gap" in [warning.code for warning in result.warnings]


@pytest.mark.slow
def test_sized_for_a_gpu_it_makes_few_calls_and_is_no_weaker(data_dir, monkeypatch):
    monkeypatch.setattr(sizing, "cpu_sizing", sizing.gpu_sizing)
    model, x, y = reference_case("fast", data_dir, 1000)
    counting = Counting(model)
    result = rb.evaluate(counting, x, y, eps=0.3, batch_size=2040)
    assert len(counting.sizes) <= 1500
    assert 770 <= result.robust.sum() <= 797 + 2


def test_a_gpu_gets_wide_calls_for_a_small_model_only():
    def sized(weights, pixels):
        return sizing.gpu_sizing(nn.Linear(weights, 1, device="meta"), pixels)

    assert sized(200_000, 28 * 28).proposals(1000) == 4
    assert sized(36_000_000, 32 * 32).least_group <= sizing.cpu_sizing(nn.Identity(), 32 * 32).least_group


def test_it_ends_when_gradients_have_broken_every_image():
    assert rb.evaluate(*linear_problem(3), eps=0.5).robust_accuracy == 0


def test_where_square_gains_nothing_it_gets_only_a_trial():
    model, x, y = linear_problem(3, count=100, shape=(1, 16, 16))
    queries = []
    model.register_forward_pre_hook(
        lambda _, given: queries.append(len(given[0]) * (not given[0].requires_grad))
    )
    assert 0.2 < rb.evaluate(model, x, y, eps=0.015).robust_accuracy < 0.8
    assert sum(queries) < 32 * 250


def test_it_averages_more_passes_where_the_gradient_is_noisier():
    model, x, y = linear_problem(3, count=40)
    x[:, 0, 0, 0] = torch.arange(40) % 2

    def noisy(x):
        """The first pixel sets the noise on the others."""
        return model(x * (1 + (0.1 + 2 * x[:, :1, :1, :1].detach()) * torch.randn_like(x)))

    tested = ModelUnderTest(noisy, Traits(is_random=True))
    passes = torch.zeros(40)
    pool = Pool(tested, x, y, ThreatModel.parse(0.1), generator_for(x), 40)
    for chosen, stepping in Averaging(pool).groups(torch.arange(40), is_rough=False):
        with stepping():
            passes[chosen] = tested.passes
    assert passes[::2].max() == 2
    assert passes[1::2].min() >= 8
