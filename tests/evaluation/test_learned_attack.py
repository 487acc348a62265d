import json

import pytest
import torch

import robustbench_nas as rb
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.testing import check_attack
from tests.attacks.linear import best_margins, linear_problem
from tests.command import rbnas

GRID = """\
dataset = "digits"
eps = 0.1
test_images = 40
models = ["lenet:width=0.1"]
defenses = ["rnn-adv:steps=2", "standard"]
ranking_attack = "learned:defense=small"
aliases.defenses.small = "l2lda:steps=2,width=2"
train = { epochs = 1, epoch_images = 64, batch_size = 32, held_out = 16, check_steps = 1 }
"""


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    folder = tmp_path_factory.mktemp("learned")
    (folder / "grid.toml").write_text(GRID)
    flags = ["--grid", folder / "grid.toml", "--out", folder, "--workers", 1]
    assert "7 computed" in rbnas("bench", *flags).err
    return RunFolder(folder), flags


@pytest.fixture
def files(bench):
    stages = (bench[0].stage(stage.key) for stage in bench[0].manifest().stages if "train" in stage.key)
    return {json.loads(stage.spec_file.read_text())["defense"]["name"]: stage.model_file for stage in stages}


@pytest.mark.parametrize("defense", ["rnn-adv", "l2lda"])
def test_a_saved_attacker_attacks_any_model_nearly_as_well_as_is_possible(files, defense):
    check_attack(f"learned:file={files[defense]}")
    model, x, y = linear_problem(2, count=200)
    result = rb.evaluate(model, x, y, eps=0.03, attacks=[f"learned:file={files[defense]}"])
    optimum = (best_margins(model, x, y, ThreatModel.parse(0.03)) <= 0).float().mean()
    assert optimum - 1e-6 <= result.robust_accuracy <= optimum + 0.02 < 0.9


def test_a_model_file_brings_its_own_attacker_or_says_that_it_has_none(files):
    flags = ["--dataset", "digits", "--eps", "0.1", "--limit", 20, "--attack", "learned"]
    direct, stored = (
        json.loads(rbnas("evaluate", files["rnn-adv"], *flags, "--json", *more).out)
        for more in ([], ["--workers", 1])
    )
    assert stored["robust"] == direct["robust"]
    assert rb.load_model(files["rnn-adv"])(torch.rand(2, 1, 8, 8)).shape == (2, 10)
    result = rbnas("evaluate", files["standard"], *flags)
    assert (result.code, "holds no attacker" in result.err) == (2, True)


def test_what_cannot_be_honoured_is_refused_before_any_attack(files):
    flags = ["--dataset", "digits", "--eps", "0.1", "--attack", "fgsm", "--attack", "learned:defense=l2lda"]
    result = rbnas("evaluate", files["rnn-adv"], *flags)
    assert (result.code, "Only a grid" in result.err, "Running" in result.err) == (2, True, False)
    assert rbnas("check", "learned").code == 2
    with pytest.raises(rb.InputError, match="already normalises"):
        rb.evaluate(rb.load_model(files["standard"]), torch.rand(1, 1, 8, 8), [0], eps=0.1, mean=0.3, std=0.4)


def test_a_grid_refuses_a_defense_that_trains_no_attacker(bench):
    result = rbnas("bench", *bench[1], "--set", "ranking_attack=learned")
    assert (result.code, "'standard' has none" in result.err) == (2, True)
