"""Short seeded runs of every defense, strategy and attack give the numbers that they were released with.

A change that fails here alters what a plugin computes. If that is meant, raise the plugin's `version`, so
that stored results are computed again, and change its entry in numbers.json.
"""

import json
from pathlib import Path

import pytest
import torch

import robustbench_nas as rb
from robustbench_nas.data.built_in.digits import Digits
from tests.command import TINY_GRID, rbnas

PINNED = json.loads(Path(__file__).with_name("numbers.json").read_text(encoding="utf-8"))
MODEL = next(Path(__file__).parents[1].glob("formats/v1/run/stages/*/model.safetensors"))
# Other kinds of CPU sum in another order.
ROUNDING = 1e-3
FIXED = "--set=defaults=fixed"

TRAINING = ["epochs=2", "batch_size=16", "epoch_images=48", "held_out=16", "check_steps=1", "lr=0.05"]
AUGMENTATION = ["pad=1", "flip=true", "cutout=2", "eps_warmup=0.5"]


def result_of(path):
    return json.loads(Path(path).with_name("result.json").read_text(encoding="utf-8"))["result"]


def training_losses(case, folder):
    defense, norm, *settings = case.split()
    keys = dict(setting.split("=") for setting in (*TRAINING, *AUGMENTATION, *settings))
    flags = [f"--set=train.{key}={value}" for key, value in keys.items()]
    flags += [
        "--dataset=digits",
        "--eps=0.2",
        f"--norm={norm}",
        f"--defense={defense}",
        "--device=cpu",
        FIXED,
    ]
    done = rbnas("train", f"{Path(__file__).with_name('network.py')}:smooth", "--out", folder, *flags)
    return [epoch["loss"] for epoch in result_of(done.out.strip())["epochs"]]


def choices_tried(strategy):
    tried = []

    def reward(choice):
        tried.append("".join(map(str, choice)))
        return (choice[0] + 2 * (choice[1] == 1) + 0.37 * choice[2]) / 5

    best = rb.optimize(strategy, choices=[3, 3, 3], reward=reward, budget=12, seed=1)
    return " ".join([*tried, "->", "".join(map(str, best))])


def verdicts(case):
    attack, norm = case.format(model=MODEL).rsplit(" ", 1)
    images = Digits(Path()).load("test")
    x, y = images.batch(torch.arange(48), "cpu"), images.labels[:48]
    eps = {"linf": 0.08, "l2": 0.4, "l1": 1}[norm]
    result = rb.evaluate(rb.load_model(MODEL), x, y, eps=eps, norm=norm, attacks=[attack])
    return "".join(str(int(robust)) for robust in result.robust)


def search_trials(folder):
    (folder / "grid.toml").write_text(TINY_GRID)
    rbnas("bench", "--grid", folder / "grid.toml", "--out", folder, "--workers=1", "--device=cpu", FIXED)
    result = result_of(next(folder.glob("stages/search-*/result.json")))
    return {"trials": result["trials"], "genotype": result["genotype"]}


def recipe_losses(recipe, folder):
    keys = {"train.epochs": 2, "train.epoch_images": 64, "train.batch_size": 16, "train.held_out": 16}
    keys |= {"train.precision": "fp32", "train.flip": True, "defaults": "fixed"}
    rb.train(None, recipe=recipe, dataset="digits", set=keys, out=folder, device="cpu", progress=False)
    return [epoch["loss"] for epoch in result_of(next(folder.glob("stages/train-*/spec.json")))["epochs"]]


def chosen_training(case, folder):
    """With the defaults that users get: what was chosen, and what the training then found."""
    model, defense, eps = case.split()
    model = model.replace("network.py", str(Path(__file__).with_name("network.py")))
    keys = {"train.epochs": 2, "train.epoch_images": 320}
    rb.train(
        model, dataset="digits", eps=eps, defense=defense, set=keys, out=folder, device="cpu", progress=False
    )
    spec = json.loads((file := next(folder.glob("stages/train-*/spec.json"))).read_text(encoding="utf-8"))
    chosen = {
        key: spec["settings"][key] for key in ("optimizer", "lr", "batch_size", "eps_warmup", "eps_scale")
    }
    losses = {
        f"loss {number}": epoch["loss"] for number, epoch in enumerate(result_of(file)["epochs"], start=1)
    }
    return chosen | losses | {"held-out loss": result_of(file)["held_out_loss"]}


def scored_trials(case, folder):
    space, scorer = case.split()
    keys = {"search.space": space, "search.scorer": scorer, "search.trials": 2, "search.held_out": 16}
    keys["defaults"] = "fixed"
    if scorer.startswith("training"):
        keys |= {"search.precision": "fp32", "search.batch_size": 16}
    if not space.startswith("residual"):
        keys |= {"search.cells": 3, "search.channels": 4}
    if space in ("nodes", "all-edges"):
        keys |= {"search.reductions": [1], "search.nodes": 2}
    rb.search(
        dataset="digits", eps=0.05, strategy="random", set=keys, out=folder, device="cpu", progress=False
    )
    trials = result_of(next(folder.glob("stages/search-*/spec.json")))["trials"]
    return {"".join(map(str, trial["choice"])): trial["reward"] for trial in trials}


def distances(norm):
    images = Digits(Path()).load("test")
    x, y = images.batch(torch.arange(6), "cpu"), images.labels[:6]
    return rb.distances(rb.load_model(MODEL), x, y, norm=norm).tolist()


@pytest.mark.parametrize(("case", "losses"), PINNED["defenses"].items(), ids=PINNED["defenses"])
def test_a_defense_gives_its_losses(case, losses, tmp_path):
    assert training_losses(case, tmp_path) == pytest.approx(losses, rel=ROUNDING)


@pytest.mark.parametrize("case", PINNED["defaults"])
def test_the_defaults_give_their_settings_and_losses(case, tmp_path):
    found, pinned = chosen_training(case, tmp_path), dict(PINNED["defaults"][case])
    assert found.pop("optimizer") == pinned.pop("optimizer")
    assert found == pytest.approx(pinned, rel=10 * ROUNDING)


@pytest.mark.parametrize("strategy", PINNED["strategies"])
def test_a_strategy_tries_its_choices(strategy):
    assert choices_tried(strategy) == PINNED["strategies"][strategy]


@pytest.mark.parametrize(
    "case",
    [pytest.param(case, marks=[pytest.mark.slow] * ("autoattack" in case)) for case in PINNED["attacks"]],
)
def test_an_attack_gives_its_verdicts(case):
    assert verdicts(case) == PINNED["attacks"][case]


def test_a_search_gives_its_rewards_and_genotype(tmp_path):
    assert search_trials(tmp_path) == PINNED["search"]


@pytest.mark.parametrize(("recipe", "losses"), PINNED["recipes"].items(), ids=PINNED["recipes"])
@pytest.mark.slow
def test_a_recipe_gives_its_losses(recipe, losses, tmp_path):
    assert recipe_losses(recipe, tmp_path) == pytest.approx(losses, rel=ROUNDING)


@pytest.mark.parametrize(("case", "rewards"), PINNED["scorers"].items(), ids=PINNED["scorers"])
def test_a_scorer_gives_its_rewards_in_a_space(case, rewards, tmp_path):
    assert scored_trials(case, tmp_path) == pytest.approx(rewards, rel=10 * ROUNDING)


@pytest.mark.parametrize(("norm", "expected"), PINNED["distances"].items(), ids=PINNED["distances"])
def test_a_norm_gives_its_distances(norm, expected):
    assert distances(norm) == pytest.approx(expected, rel=20 * ROUNDING)
