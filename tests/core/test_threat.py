import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robustbench_nas import InputError
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel

threats = st.builds(ThreatModel, norm=st.sampled_from(["linf", "l2", "l1"]), eps=st.floats(0, 1))
seeds = st.integers(0, 2**31)


def images(seed):
    """With many pixels at exactly 0 and 1, as in MNIST."""
    generator = torch.Generator().manual_seed(seed)
    return (2 * torch.rand(4, 2, 3, 5, generator=generator) - 0.5).clamp(0, 1), generator


@given(threats, seeds)
def test_projections_and_samples_are_allowed(threat, seed):
    x, generator = images(seed)
    projected = threat.project(x + 3 * torch.randn(x.shape, generator=generator), x)
    assert threat.allows(projected, x).all()
    assert torch.allclose(threat.project(projected, x), projected, atol=1e-5)
    assert threat.allows(threat.sample(x, ImageGenerator(seed, torch.arange(4))), x).all()


@pytest.mark.parametrize("norm", ["linf", "l2", "l1"])
@pytest.mark.parametrize("pixel", [0.61, float("nan")])
def test_one_pixel_outside_the_ball_is_caught(norm, pixel):
    x = torch.full((2, 1, 2, 2), 0.5)
    moved = x.clone()
    moved[1, 0, 0, 0] = pixel
    assert ThreatModel.parse(0.1, norm).allows(moved, x).tolist() == [True, False]


def test_l2_budget_that_a_full_pixel_cannot_use_goes_to_the_others():
    x = torch.tensor([[[[1.0, 0.0]]]])
    assert ThreatModel.parse(0.5, "l2").project(x + 1, x).flatten().tolist() == pytest.approx([1.0, 0.5])


@given(st.floats(0.01, 5), seeds)
def test_no_allowed_image_is_nearer_than_the_l1_projection(eps, seed):
    threat, (x, generator) = ThreatModel(norm="l1", eps=eps), images(seed)
    outside = x + torch.randn(x.shape, generator=generator)
    projected = threat.project(outside, x)
    # The allowed image that lies farthest along the residual must not be beyond the projection.
    residual = (outside - projected).flatten(1)
    order = residual.abs().argsort(1, descending=True)
    room = torch.where(residual > 0, 1 - x.flatten(1), x.flatten(1)).gather(1, order)
    moves = (eps - (room.cumsum(1) - room)).clamp(min=0).minimum(room)
    farthest = (residual.abs().gather(1, order) * moves).sum(1)
    assert (farthest <= (residual * (projected - x).flatten(1)).sum(1) + 1e-4).all()


def test_the_l1_projection_of_a_large_image_is_allowed():
    threat, x = (
        ThreatModel.parse(1, "l1"),
        torch.rand(2, 3, 224, 224, generator=torch.Generator().manual_seed(0)),
    )
    assert threat.allows(threat.project(x + 1, x), x).all()


def test_eps_stays_exact():
    assert ThreatModel.parse("8/255", "Linf").eps == 8 / 255
    assert [str(ThreatModel.parse(eps)) for eps in ("8/255", 0.031)] == ["linf eps 8/255", "linf eps 0.031"]


@pytest.mark.parametrize(
    ("eps", "hint"),
    [(8, "8/255"), ("0,3", "like 0.3"), ("1/0", "not a number"), (-1, "at least 0"), ("nan", "finite")],
)
def test_bad_eps_names_the_hint(eps, hint):
    with pytest.raises(InputError, match=hint):
        ThreatModel.parse(eps)
