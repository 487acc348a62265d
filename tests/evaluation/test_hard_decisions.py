"""Models that select, remember or save memory, against the closed form of the linear model inside."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import robustbench_nas as rb
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.evaluation.fast_copy import fast_copy
from tests.attacks.linear import best_margins, linear_problem

EPS, PGD = 0.04, "pgd:steps=8"


@pytest.fixture(scope="module")
def problem():
    model, x, _ = linear_problem(2, count=48, shape=(3, 8, 8))
    y = model(x).argmax(1)
    truth = best_margins(model, x, y, ThreatModel.parse(EPS)) <= 0
    assert 8 < truth.sum() < 40
    return model, x, y, truth


class Around(nn.Module):
    def __init__(self, model, function):
        super().__init__()
        self.model, self.function = model, function

    def forward(self, x):
        return self.function(self.model, x)


def nearest_of_six(model, x):
    """Each class has three stored points, which lie in pairs on both sides of the boundary."""
    bank = torch.tensor([[1.0], [-1.0], [2.0], [-2.0], [3.0], [-3.0]])
    lead = -model(x).diff()
    return torch.eye(2).repeat(3, 1)[torch.cdist(lead, bank).topk(3, largest=False).indices].sum(1)


SAME_ANSWERS = {
    "a vote in turn": lambda model, x: sum(F.one_hot((k * model(x)).argmax(1), 2).float() for k in (1, 2, 3)),
    "a stacked vote": lambda model, x: (
        F.one_hot(torch.stack([k * model(x) for k in (1, 2, 3)]).max(2).indices, 2).sum(0).float()
    ),
    "nearest neighbours": nearest_of_six,
    "a comparison": lambda model, x: (model(x) > model(x).flip(1)).float(),
    "masks": lambda model, x: torch.where(
        model(x) > model(x).flip(1), torch.tensor(True), torch.tensor(False)
    ).float(),
    "reentrant checkpointing": lambda model, x: checkpoint(model, x, use_reentrant=True),
}


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("name", SAME_ANSWERS)
def test_a_model_with_the_same_answers_gets_the_exact_figure(problem, name):
    model, x, y, truth = problem
    result = rb.evaluate(Around(model, SAME_ANSWERS[name]), x, y, eps=EPS, attacks=PGD)
    assert result.clean_accuracy == 1
    assert result.robust.tolist() == truth.tolist()
    assert not result.unreliable


def test_a_value_that_only_jumps_is_attacked_across_its_jumps():
    """Most of the evidence comes from pixels that a threshold cuts off, and so have no gradient."""
    weights = torch.cat([torch.ones(60), 1e-3 * torch.ones(4)])

    def gated(_, x):
        total = (x.flatten(1) * (x.flatten(1) >= 0.5)) @ weights
        return torch.stack([20 - total, total - 20], 1)

    x = torch.cat([0.47 + 0.02 * torch.rand(16, 60), torch.full((16, 4), 0.8)], 1).view(16, 1, 8, 8)
    model, y = Around(nn.Identity(), gated), torch.zeros(16, dtype=torch.long)
    assert rb.evaluate(model, x, y, eps=EPS, attacks="bim:steps=8", see_through=False).robust_accuracy == 1
    assert rb.evaluate(model, x, y, eps=EPS, attacks="bim:steps=8").robust_accuracy == 0


def test_a_hand_written_leaky_relu_needs_no_stand_in(problem):
    _, x, _, _ = problem
    layers = nn.Sequential(nn.Flatten(), nn.Linear(192, 64), nn.Linear(64, 2))
    model = Around(layers, lambda net, x: net[2](torch.where((units := net[:2](x)) > 0, units, 0.1 * units)))
    result = rb.evaluate(model, x, model(x).argmax(1), eps=EPS, attacks=PGD)
    assert "seen-through" not in [warning.code for warning in result.warnings]


class Remembers(nn.Module):
    """It answers a query that is near an earlier one as it did then."""

    def __init__(self, model):
        super().__init__()
        self.model, self.seen = model, []

    def forward(self, x):
        logits = self.model(x)
        for earlier, answers in self.seen:
            distance, nearest = torch.cdist(x.flatten(1), earlier, p=torch.inf).min(1)
            logits = torch.where(distance[:, None] < 2 * EPS, answers[nearest], logits)
        self.seen.append((x.detach().flatten(1), logits.detach()))
        return logits


def test_a_model_that_remembers_is_judged_from_its_first_state_and_keeps_it(problem):
    model, x, y, truth = problem
    remembering = Remembers(model)
    result = rb.evaluate(remembering, x, y, eps=EPS, attacks=PGD, certify=True)
    assert result.robust.tolist() == truth.tolist()
    assert remembering.seen == []
    assert result.certified is None and "stateful-model" in [warning.code for warning in result.warnings]


def test_a_hook_still_reaches_its_dict_and_a_cache_is_not_built_for_each_query(problem):
    model, x, y, truth = problem
    found, built, inner = {}, [], copy.deepcopy(model)
    inner.register_forward_hook(lambda *call: found.update(logits=call[2]))
    hooked = Around(inner, lambda net, x: (net(x), hooked.found["logits"])[1])
    hooked.found = found

    def caching(net, x):
        if not hasattr(net, "bank"):
            net.bank = built.append(1) or torch.zeros(2)
        return net(x) + net.bank

    for given in (hooked, Around(copy.deepcopy(model), caching)):
        result = rb.evaluate(given, x, y, eps=EPS, attacks=PGD)
        assert (result.robust.tolist(), result.warnings) == (truth.tolist(), [])
        assert torch.equal(given(1 - x), model(1 - x))
    assert len(built) <= 4


def test_a_model_that_learns_from_its_queries_is_refused_by_its_weight(problem):
    model, x, y, _ = problem

    def learning(net, x):
        with torch.no_grad():
            net[1].bias += x.mean()
        return net(x)

    with pytest.raises(rb.InputError, match=r"model\.1\.bias"):
        rb.evaluate(Around(copy.deepcopy(model), learning), x, y, eps=EPS, attacks=PGD)


def test_weights_that_were_made_in_inference_mode_are_attacked(problem):
    model, x, y, truth = problem
    with torch.inference_mode():
        made = nn.Sequential(nn.Flatten(), nn.Linear(192, 2))
        made.load_state_dict(model.state_dict())
    assert rb.evaluate(made, x, y, eps=EPS, attacks=PGD).robust.tolist() == truth.tolist()


def test_a_convolution_that_feeds_two_batch_norms_is_not_folded():
    """The second norm's gate is shut for the images that the copy is checked on."""
    layers = nn.ModuleList([nn.Conv2d(3, 2, 3), nn.BatchNorm2d(2), nn.BatchNorm2d(2)])
    layers[1].running_var.fill_(9)

    def gated(net, x):
        features = net[0](x)
        return (net[1](features) + net[2](features) * (x.mean() > 0.8)).mean((2, 3))

    model, bright = Around(layers, gated).eval().requires_grad_(False), torch.full((2, 3, 8, 8), 0.9)
    twin = fast_copy(model, torch.rand(2, 3, 8, 8), lambda module: module) or model
    assert torch.allclose(twin(bright), model(bright), atol=1e-5)
