from copy import deepcopy

import pytest
import torch

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.starts import mixed_start
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.testing import check_defense
from tests.training.helpers import small_network

MULTI_STEP = ["pgd", "trades", "rnn-adv", "rnn-trades"]


def test_half_of_the_mixed_starts_are_corners_and_the_others_are_not_clipped():
    black = torch.zeros(400, 1, 8, 8)
    start = mixed_start(black, ThreatModel.parse(0.25), ImageGenerator(0, torch.arange(400))).flatten(1)
    at_a_corner = ((start == 0) | (start == 0.25)).all(1)
    assert 170 < at_a_corner.sum() < 230
    assert start[at_a_corner].mean() == pytest.approx(0.125, abs=0.01)
    assert start[~at_a_corner].std() == pytest.approx(0.25 / 3**0.5, abs=0.01)


@pytest.mark.parametrize("name", MULTI_STEP)
def test_a_defense_keeps_its_contract_from_the_mixed_start(name):
    check_defense(f"{name}:steps=2,start=mixed,mode=batch")


@pytest.mark.parametrize("name", ["fgsm-rs", *MULTI_STEP])
def test_in_batch_mode_an_attack_is_that_of_train_mode_but_moves_no_running_statistic(name):
    x, y, made = torch.rand(8, 1, 8, 8), torch.arange(8), {}
    for mode in ("train", "batch"):
        model = small_network()
        before, defense = deepcopy(model[1]), create("defenses", resolve("defenses", f"{name}:mode={mode}"))
        made[mode] = defense.make_examples(model, x, y, ThreatModel.parse(0.1), ImageGenerator(0, y))
        assert torch.equal(model[1].running_mean, before.running_mean) == (mode == "batch")
        assert model[1].momentum == before.momentum
    assert torch.equal(made["train"], made["batch"])
