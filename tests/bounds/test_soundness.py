"""No allowed image leaves the bounds, and no proof contradicts a solver."""

import numpy as np
import pytest
import torch
from scipy.optimize import Bounds as Limits
from scipy.optimize import LinearConstraint, milp
from torch import nn

import robustbench_nas as rb
from benchmarks.reference_models import first_test_images, small_mnist
from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.bounds import patches
from robustbench_nas.bounds.narrowing import foreseen, narrowed
from robustbench_nas.bounds.propagation import Bounds
from robustbench_nas.bounds.rule import Box
from robustbench_nas.bounds.tracing import trace
from robustbench_nas.core.threat import NORMS, ThreatModel
from tests.bounds.networks import ACTIVATIONS, MIDDLES, MORE_ACTIVATIONS, SHAPE, Network
from tests.bounds.random_graphs import trials

CASES = [(name, 0) for name in MIDDLES] + [("residual", place) for place in range(1, len(ACTIVATIONS))]
THREATS = [
    ThreatModel.parse(0.002),
    ThreatModel.parse(0.05),
    ThreatModel.parse(0.2, "l2"),
    ThreatModel.parse(0.5, "l1"),
]


@pytest.mark.parametrize(("middle", "activation"), CASES)
def test_no_sampled_or_attacked_point_leaves_the_bounds(middle, activation):
    model, x = Network(MIDDLES[middle], ACTIVATIONS[activation]), torch.rand(2, *SHAPE)
    graph, signs = trace(model, x), torch.cat([torch.eye(3), -torch.eye(3)])
    torch.testing.assert_close(graph.values(x)[-1], model(x), atol=1e-4, rtol=1e-4)
    origins, aims = x.repeat_interleave(6, 0), signs.repeat(2, 1)
    for threat in THREATS:
        bounds = Bounds.of(graph, x, threat, 2**17, narrowed)
        highest = bounds.highest(len(graph.rules), signs.expand(2, 6, 3)).flatten()
        start = threat.sample(origins, ImageGenerator(0, torch.arange(12)))
        end = ascend(
            lambda point: (model(point) * aims).sum(1), origins, start, threat, steps=6, step=threat.eps / 2
        )
        for point in (start, end):
            assert ((model(point) * aims).sum(1) <= highest).all()
            for box, values in zip(bounds.boxes, graph.values(point), strict=True):
                assert (
                    (values.unflatten(0, (2, 6)) - box.middle[:, None]).abs() <= box.radius[:, None]
                ).all()
        if (
            threat is THREATS[0]
        ):  # In so small a ball a network is nearly linear, and the bounds must be tight.
            reached, plain = (model(end) * aims).sum(1), (model(origins) * aims).sum(1)
            assert (highest - plain).sum() < 4 * (reached - plain).sum() + 0.01


# The three single seeds have a product or a pooling whose input an activation reads later.
@pytest.mark.parametrize(
    "seeds", [[29, 169, 192, *range(8)], pytest.param(range(200, 400), marks=pytest.mark.slow)]
)
def test_brute_force_leaves_no_bound_of_a_random_graph(seeds):
    counts, faulty = trials(seeds)
    assert not faulty
    assert all(counts[f"{kind} in {norm}"] > len(seeds) for kind in ("proved", "broken") for norm in NORMS)


@pytest.mark.parametrize("threat", THREATS[1:], ids=str)
def test_a_sample_of_the_intervals_foresees_the_linear_bounds(threat):
    model, x = Network(MIDDLES["residual"], torch.relu), torch.rand(2, *SHAPE)
    graph = trace(model, x)
    plain, guessed, found = (
        Bounds.of(graph, x, threat, 2**17, narrowing).boxes[-1].radius.mean()
        for narrowing in (None, foreseen, narrowed)
    )
    assert guessed < 1.5 * found < plain


@pytest.mark.parametrize("activation", ACTIVATIONS + MORE_ACTIVATIONS)
def test_the_lines_enclose_an_activation_on_intervals_of_any_width(activation):
    box = Box(4 * torch.randn(500, 1), 10 ** torch.empty(500, 1).uniform_(-4, 1.3))
    rule = trace(lambda x: activation(x.clone()), box.middle).rules[-1]
    points = box.middle + box.radius * torch.linspace(-1, 1, 401)
    values, (offset, spread, slope, sway), error = (
        activation(points.clone()),
        rule.lines(box),
        rule.error(box),
    )
    assert (
        (values - offset - slope * points).abs() <= spread + (0 if sway is None else sway * points) + error
    ).all()
    assert ((values - rule.interval(box).middle).abs() <= rule.interval(box).radius + error).all()


@pytest.mark.parametrize("middle", ["residual", "strided", "arithmetic"])
@pytest.mark.parametrize("most_matrix_values", [0, 2**20])
def test_patches_give_the_bounds_of_whole_images(middle, most_matrix_values, monkeypatch):
    model, x = Network(MIDDLES[middle], torch.relu), torch.rand(2, *SHAPE)
    graph = trace(model, x)
    assert patches.Patches.of(graph, len(graph.rules) - 5, SHAPE)
    monkeypatch.setattr(patches, "_MOST_MATRIX_VALUES", most_matrix_values)
    found = Bounds.of(graph, x, THREATS[1], 2**17, narrowed).highest(
        len(graph.rules), torch.eye(3).expand(2, 3, 3)
    )
    monkeypatch.setattr(patches.Patches, "of", lambda *_: None)
    whole = Bounds.of(graph, x, THREATS[1], 2**17, narrowed).highest(
        len(graph.rules), torch.eye(3).expand(2, 3, 3)
    )
    torch.testing.assert_close(found, whole, atol=0.03, rtol=0.05)


def exact_lead(layers, x, eps, direction):
    """The most that `direction` times the logits can be, with a binary variable for each ReLU."""
    weights, biases = (
        [getattr(layer, name).double().numpy() for layer in layers] for name in ("weight", "bias")
    )
    inputs, units = len(x), sum(map(len, biases[:-1]))
    unit, big = np.eye(inputs + 2 * units), 100
    constraints, values, first = [], unit[:inputs], inputs
    for weight, bias in zip(weights[:-1], biases[:-1], strict=True):
        after, is_on = unit[first : first + len(bias)], unit[first + units : first + units + len(bias)]
        constraints += [
            LinearConstraint(after - weight @ values, lb=bias),
            LinearConstraint(after - weight @ values + big * is_on, ub=bias + big),
            LinearConstraint(after - big * is_on, ub=0),
        ]
        values, first = after, first + len(bias)
    low, high = (
        np.r_[(x - eps).clamp(0, 1), np.zeros(2 * units)],
        np.r_[(x + eps).clamp(0, 1), [big] * units, [1] * units],
    )
    integrality = np.arange(len(unit)) >= inputs + units
    found = milp(
        -direction @ weights[-1] @ values,
        constraints=constraints,
        integrality=integrality,
        bounds=Limits(low, high),
    )
    return direction @ biases[-1] - found.fun


def test_no_proof_contradicts_a_solver_and_most_that_hold_are_found():
    layers = [nn.Linear(4, 7), nn.Linear(7, 6), nn.Linear(6, 2)]
    model = nn.Sequential(nn.Flatten(), layers[0], nn.ReLU(), layers[1], nn.ReLU(), layers[2]).requires_grad_(
        False
    )
    x = torch.rand(40, 1, 2, 2)
    for layer in layers:
        layer.weight.mul_(3)
    layers[2].bias[0] += model(x).diff().median()
    y = model(x).argmax(1)
    leads = [
        exact_lead(layers, image.flatten(), 0.08, np.array([1, -1]) * (2 * int(label) - 1))
        for image, label in zip(x, y, strict=True)
    ]
    robust, proved = torch.tensor(leads) < 0, rb.certify(model, x, y, eps=0.08)
    assert 8 < robust.sum() < 36
    assert not (proved & ~robust).any()
    assert proved.sum() >= 0.8 * robust.sum()


def test_a_lead_that_rounding_can_undo_is_not_proved():
    """In exact arithmetic class 0 always leads by 1. In float32 that is lost beside 10^8."""
    first, second = nn.Linear(1, 2), nn.Linear(2, 2)
    first.load_state_dict({"weight": torch.full((2, 1), 1e8), "bias": torch.tensor([1.0, 0])})
    second.load_state_dict(
        {"weight": torch.tensor([[0.0, 0], [1, -1]]).flip(0), "bias": torch.tensor([0, 0.5])}
    )
    model, x = nn.Sequential(nn.Flatten(), first, second), torch.zeros(1, 1, 1, 1)
    assert [int(model(point).argmax()) for point in (x, x + 0.5)] == [0, 1]
    graph = trace(model.requires_grad_(False), x)
    assert (
        Bounds.of(graph, x, ThreatModel.parse(0.5), 2**17).highest(
            len(graph.rules), torch.tensor([[[-1.0, 1]]])
        )
        > 0
    )


@pytest.mark.slow
def test_published_networks_get_no_more_than_their_exact_figures(data_dir):
    x, y = first_test_images("mnist", data_dir, 10_000)
    tiny = nn.Sequential(
        *(nn.Conv2d(1, 4, 5, 2, 2), nn.ReLU(), nn.Conv2d(4, 8, 5, 2, 2), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(392, 128), nn.ReLU(), nn.Linear(128, 10)),
    )
    convex = small_mnist()
    for model, file in ((tiny, "abcrown_mnist_tiny.pt"), (convex, "mipverify_mnist_wk17a.pth")):
        model.load_state_dict(torch.load(data_dir / "checkpoints" / file, "cpu", weights_only=True))
    broken = [333, 758, 1028, 1105, 1406, 2244, 3343, 3542, 4432, 4479, 4633, 4963, 4974, 6605, 7027, 7903]
    broken += [8847, 9680, 9751, 9754]
    assert not rb.certify(tiny, x[broken], y[broken], eps=0.3).any()
    assert rb.certify(tiny, x[:100], y[:100], eps=0.3).any()
    assert 471 <= rb.certify(convex, x[:500], y[:500], eps=0.1).sum() <= 477
