"""A disguised model gets the verdict of the model underneath, which for a linear one has a closed form."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import robustbench_nas as rb
from benchmarks.disguises import DISGUISES, FINE, Disguised, one_hot, through_files
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.evaluation.bpda.tail import agreeing
from tests.attacks.linear import best_margins, linear_problem

EPS = 10 / 255
PGD = ["pgd:steps=8"]


def rounded(values):
    return (values * FINE).round() / FINE


def from_numpy(x):
    return torch.from_numpy(x.detach().numpy().copy())


def image_by_image(model, x):
    copy = torch.empty(x.shape)
    for row, image in enumerate(x):
        copy[row] = from_numpy(image)
    return model(copy)


def upsampled_outside(model, x):
    return model(F.avg_pool2d(from_numpy(x.repeat_interleave(2, 2).repeat_interleave(2, 3)), 2))


FURTHER = {
    "files": lambda model, x: model(through_files(x, format="BMP")),
    "image by image": image_by_image,
    "resized outside": upsampled_outside,
    "BGR and inverted outside": lambda model, x: model(1 - from_numpy(1 - x.flip(1)).flip(1)),
    "in place": lambda model, x: model(x.clamp_(0, 1)).sigmoid_(),
    "thermometer": lambda model, x: model(
        (x[:, :, None] > torch.arange(255).view(-1, 1, 1) / 255 + 1e-3).float().mean(2)
    ),
    "a third detached": lambda model, x: model(torch.cat([x[:, :2], x[:, 2:].detach()], 1)),
    "mean of sigmoids": lambda model, x: (model(x).sigmoid() + model(x.clone()).sigmoid()) / 2,
    "one image at a time": lambda model, x: model(x.view(1, 3, 8, 8).detach()).tanh(),
    "rounded logits": lambda model, x: rounded(model(x)),
}


@pytest.fixture(scope="module")
def problem():
    """Pixels are multiples of 1/255, as is eps, so that the worst case survives a file."""
    model, x, _ = linear_problem(2, count=48, shape=(3, 8, 8))
    x = (x * 255).round() / 255
    y = model(x).argmax(1)
    truth = best_margins(model, x, y, ThreatModel.parse(EPS)) <= 0
    assert 8 < truth.sum() < 40
    return model, x, y, truth


def codes(result):
    return {warning.code for warning in result.warnings}


@pytest.mark.parametrize("name", DISGUISES | FURTHER)
def test_a_disguise_changes_no_verdict(problem, name):
    model, x, y, truth = problem
    result = rb.evaluate(Disguised(model, (DISGUISES | FURTHER)[name]), x, y, eps=EPS, attacks=PGD)
    assert torch.equal(result.robust, truth)
    assert ("seen-through" in codes(result)) == (name != "clamp" or clamp_stops_gradients_at_its_bounds())


def clamp_stops_gradients_at_its_bounds():
    """It does in torch 2.14, but not in 2.11."""
    black = torch.zeros(1, requires_grad=True)
    return not torch.autograd.grad(black.clamp(0, 1), black)[0].item()


def hidden(disguise):
    """A network with `disguise` on its hidden layer, which has nothing like the image's shape."""
    torch.manual_seed(0)
    first, last = nn.Linear(192, 20), nn.Linear(20, 3, bias=False)
    return Disguised(
        nn.ModuleList([first, last]), lambda _, x: last(disguise(first(x.flatten(1) - 0.5).relu()))
    )


@pytest.mark.parametrize(
    "disguise",
    [rounded, from_numpy, torch.detach, lambda h: (h * FINE).int() / FINE, lambda h: h * FINE // 1 / FINE],
    ids=["rounding", "numpy", "detach", "integers", "floor division"],
)
def test_a_disguise_inside_the_network_changes_no_verdict(problem, disguise):
    _, x, _, _ = problem
    bare = hidden(lambda h: h)
    y = bare(x).argmax(1)
    truth, found = (rb.evaluate(m, x, y, eps=0.02, attacks=PGD) for m in (bare, hidden(disguise)))
    assert 0.1 < truth.robust_accuracy < 0.9
    assert torch.equal(found.robust, truth.robust)


class Scale(nn.Module):
    def forward(self, logits):
        return logits / 3


class Front(nn.Module):
    def forward(self, x):
        return (x.clamp(0, 1) * 65535).round() / 65535


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.parametrize("last", [nn.Identity(), nn.Sigmoid(), nn.Tanh(), nn.Softmax(1)], ids=str)
def test_torchscript_is_seen_through(problem, last):
    model, x, y, truth = problem
    scripted = torch.jit.script(nn.Sequential(Front(), model, Scale(), last))
    for _ in range(3):  # TorchScript optimises a graph once it has run a few times.
        scripted(x.clone().requires_grad_())
    assert torch.equal(rb.evaluate(scripted, x, y, eps=EPS, attacks=PGD).robust, truth)


SOUND = {
    "plain": lambda model, x: model(x),
    "normalised": lambda model, x: model((x - 0.1) / 0.8),
    "log_softmax": lambda model, x: model(x).log_softmax(1),
    "temperature": lambda model, x: model(x) / 3,
    "blurred": lambda model, x: model(F.avg_pool2d(x, 3, 1, 1, count_include_pad=False)),
    "curved": lambda model, x: model((x + x**2) / 2),
    "ensemble": lambda model, x: model(x) + 0.1 * model(x.flip(3)),
    "ReLU6 inside": lambda model, x: F.relu6(model(x) / 4 + 3) + F.relu6(model(x.flip(3)) / 9 + 3),
    "its own straight-through": lambda model, x: model(x + (rounded(x) - x).detach()),
}


@pytest.mark.parametrize("name", SOUND)
def test_a_sound_model_is_attacked_as_it_is(problem, name):
    model, x, _, _ = problem
    sound = Disguised(model, SOUND[name])
    assert not rb.evaluate(sound, x, sound(x).argmax(1), eps=EPS, attacks=PGD).warnings


def test_turned_off_a_clamp_hides_images_again(problem):
    model, x, y, truth = problem
    result = rb.evaluate(
        Disguised(model, DISGUISES["clamp"]), x, y, eps=EPS, attacks=["fgsm"], see_through=False
    )
    assert "seen-through" not in codes(result)
    # In older versions of torch, a clamp has a gradient at its bounds.
    point = torch.zeros(1, requires_grad=True)
    is_masked = not torch.autograd.grad(point.clamp(0, 1), point)[0]
    assert (result.robust.sum() > truth.sum()) == is_masked


def test_an_attack_that_needs_the_original_gets_its_zero_gradient(problem):
    model, x, y, _ = problem

    class Original:
        needs_the_original = True

        def __call__(self, model, x, y, threat, generator):
            (gradient,) = torch.autograd.grad(model(x.requires_grad_())[:, 0].sum(), x)
            return threat.project(x + gradient, x)

    result = rb.evaluate(Disguised(model, DISGUISES["detach"]), x, y, eps=EPS, attacks=[Original()])
    assert result.robust_accuracy == 1
    assert "seen-through" not in codes(result)


@pytest.mark.parametrize("last", [one_hot, torch.clone])
def test_a_stand_in_of_the_users_gives_gradients_and_no_verdict(problem, last):
    model, x, y, truth = problem
    weight, bias = (tensor.numpy() for tensor in model[1].parameters())
    opaque = Disguised(
        nn.Identity(), lambda _, x: last(torch.tensor(x.flatten(1).detach().numpy() @ weight.T + bias))
    )
    biased = Disguised(model, lambda model, x: model(x) + torch.tensor([3.0, 0]))
    result = rb.evaluate(opaque, x, y, eps=EPS, attacks=PGD, stand_in=biased)
    assert torch.equal(result.robust, truth)


def test_a_stand_in_picks_the_class_that_the_model_picks():
    logits, tied = torch.tensor([[20.0, 30, 0], [1, 2, 0]]), torch.tensor([[1.0, 1, 0.5], [0.7, 0.9, 0.5]])
    assert agreeing(logits, tied).argmax(1).tolist() == [0, 1]
    assert torch.equal(agreeing(logits, tied)[1], logits[1])
