import random
from importlib.util import find_spec

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy

from robustbench_nas import testing
from robustbench_nas.plugins.registry import available
from robustbench_nas.strategies.random_search import RandomSearch
from tests.command import rbnas

CHECKS = {
    "ops": testing.check_op,
    "strategies": testing.check_strategy,
    "defenses": testing.check_defense,
    "attacks": testing.check_attack,
}
OPTIONS = {"torchattacks": ":PGD", "square": ":queries=100", "cascade": ":effort=0.1"}
EXTRAS = {"torchattacks": "torchattacks", "tpe": "optuna"}
# test_learned_attack.py checks `learned`, which needs a trained model.
BUILT_INS = [(kind, name) for kind in CHECKS for name in available(kind) if name != "learned"]


@pytest.mark.parametrize(("kind", "name"), BUILT_INS)
def test_every_built_in_keeps_its_contract(kind, name):
    if name in EXTRAS and not find_spec(EXTRAS[name]):
        pytest.skip("needs an extra")
    CHECKS[kind](name + OPTIONS.get(name, ""))


class Op(nn.Module):
    def __init__(self, function, stride):
        super().__init__()
        self.function, self.stride, self.unsaved = function, stride, torch.rand(())

    def forward(self, x):
        return self.function(self, x)[:, :, :: self.stride, :: self.stride]


@pytest.mark.parametrize(
    ("op", "fault"),
    [
        (lambda channels, stride: nn.Identity(), r"stride 2.*not \(3, 4, 4, 4\)"),
        (lambda channels, stride: nn.MaxPool2d(stride), r"7x5.*not \(3, 6, 4, 3\)"),
        (lambda channels, stride: torch.relu, "not a torch.nn.Module"),
        (lambda channels, stride: nn.Conv2d(4, 4, 1, stride), "6 channels.*RuntimeError"),
        (lambda _, stride: Op(lambda _, x: x.relu_(), stride), "writes to its input"),
        (lambda _, stride: Op(lambda _, x: x.sign(), stride), "no gradient reaches"),
        (lambda _, stride: Op(lambda _, x: x + torch.rand(()), stride), "random in eval mode"),
        (lambda _, stride: Op(lambda _, x: x - x.mean(0), stride), "others in its batch"),
        (lambda _, stride: Op(lambda op, x: x * op.unsaved, stride), "a saved copy"),
    ],
)
def test_a_faulty_op_is_told_what_is_wrong(op, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_op(op)


@pytest.mark.parametrize(
    ("methods", "fault"),
    [
        ({"ask": lambda self: tuple(map(random.randrange, self._choices))}, "cannot resume"),
        ({"ask": lambda self: self._choices}, r"ask\(\) gave 3 for decision 0"),
        ({"recommend": lambda self: self.ask()}, "changes later trials"),
    ],
)
def test_a_faulty_strategy_is_told_what_is_wrong(methods, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_strategy(type("Faulty", (RandomSearch,), methods))


def counting():
    calls = []
    return lambda model, x, y, *_: calls.append(None) or len(calls) * cross_entropy(model(x), y)


@pytest.mark.parametrize(
    ("defense", "fault"),
    [
        (lambda: lambda model, x, y, *_: cross_entropy(model(x), y, reduction="none"), "one loss"),
        (lambda: lambda model, x, y, *_: cross_entropy(model.eval()(x), y), "in eval mode"),
        (lambda: lambda model, x, y, *_: cross_entropy(model(x), y).detach(), "no gradient"),
        (
            lambda: lambda model, x, y, threat, _: cross_entropy(model(x / threat.eps), y),
            "eps 0, .*not finite",
        ),
        (counting, "interrupted training"),
    ],
)
def test_a_faulty_defense_is_told_what_is_wrong(defense, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_defense(defense)


@pytest.mark.parametrize(
    ("attack", "fault"),
    [
        (lambda model, x, y, threat, _: x + threat.eps, "leave the ball"),
        (lambda model, x, y, threat, _: x, "returns the clean images"),
        (lambda model, x, y, threat, generator: threat.sample(x, generator).squeeze(), "batch of 1.*shape"),
    ],
)
def test_a_faulty_attack_is_told_what_is_wrong(attack, fault):
    with pytest.raises(AssertionError, match=fault):
        testing.check_attack(lambda: attack)


def test_the_command_checks_every_plugin_of_a_name(install_plugin):
    assert rbnas("check", "pgd").out.count("keeps its contract") == 2
    install_plugin(
        "lazy", "from torch import nn\ndef op(c, s):\n    return nn.Identity()", ops={"lazy": "op"}
    )
    result = rbnas("check", "lazy")
    assert (result.code, "stride 2" in result.out) == (1, True)
    result = rbnas("check", "gabbor")
    assert (result.code, "Did you mean 'gabor'" in result.err) == (2, True)
