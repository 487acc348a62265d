from copy import deepcopy

import pytest
import torch

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.starts import STARTS, grey_start, mixed_start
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


def test_most_grey_starts_bring_each_pixel_as_near_to_grey_as_the_ball_allows():
    x = torch.tensor([0, 0.45, 0.55, 1]).repeat(400, 1, 8, 1)
    start = grey_start(x, ThreatModel.parse(0.25), ImageGenerator(0, torch.arange(400)))
    assert (start - x).abs().max() <= 0.25 + 1e-6
    is_grey = ((start[..., 0] == 0.25) & (start[..., 3] == 0.75)).flatten(1).all(1)
    assert 250 < is_grey.sum() < 310
    assert start[is_grey][..., 1:3].std() == pytest.approx(0.4 / 12**0.5, abs=0.01)


@pytest.mark.parametrize("start", STARTS)
@pytest.mark.parametrize("name", MULTI_STEP)
def test_a_defense_keeps_its_contract_from_every_start(name, start):
    check_defense(f"{name}:steps=2,start={start},mode=batch")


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
