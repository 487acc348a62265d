import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robustbench_nas.attacks.losses import margin
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.attacks.square import Square
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.plugins.components import create, resolve
from tests.attacks.linear import best_margins, generator_for, linear_problem

LINF, L2 = ThreatModel.parse(0.05), ThreatModel.parse(0.3, "l2")


@pytest.mark.parametrize(("threat", "share"), [(LINF, 0.999), (L2, 0.6)], ids=str)
def test_square_nears_the_optimum_of_a_linear_model(threat, share):
    model, x, y = linear_problem(2)
    best, clean = best_margins(model, x, y, threat), margin(model(x), y)
    reached = margin(model(Square(queries=1000)(model, x, y, threat, generator_for(x))), y)
    assert ((reached - clean) / (best - clean))[best < 0].mean() > share
    assert (reached <= best + 1e-4).all()


@given(st.tuples(st.integers(1, 3), st.integers(1, 9), st.integers(1, 9)), st.sampled_from([LINF, L2]))
def test_square_stays_in_the_ball_for_any_shape(shape, threat):
    model, x, y = linear_problem(3, count=2, shape=shape)
    assert threat.allows(Square(queries=15)(model, x, y, threat, generator_for(x)), x).all()


@pytest.mark.parametrize("text", ["square:queries=150", "pgd:steps=2,restarts=2", "apgd-ce:steps=3"])
def test_an_images_result_does_not_depend_on_its_batch(text):
    model, x, y = linear_problem(3, count=6)
    attack = create("attacks", resolve("attacks", text))
    alone = attack(model, x[4:5], y[4:5], LINF, ImageGenerator(0, torch.tensor([4])))
    assert torch.allclose(alone[0], attack(model, x, y, LINF, generator_for(x))[4], atol=1e-6)
