import threading
from functools import partial

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import TensorDataset

import robustbench_nas as rb
from benchmarks.reference_models import first_test_images
from tests.command import rbnas

X, Y = first_test_images("digits", None, 160)
SHORT = {"train.epochs": 2, "train.batch_size": 32, "train.lr": 0.1, "train.check_steps": 1}
SEARCH = {
    "space": "edges",
    "cells": 1,
    "nodes": 1,
    "reductions": [],
    "channels": 2,
    "epoch_images": 16,
    "held_out": 8,
    "trials": 2,
}
GRID = {
    "dataset": {"train": (X[:120], Y[:120]), "test": (X[120:], Y[120:])},
    "eps": 0.1,
    "ranking_attack": "",
}

pytestmark = pytest.mark.filterwarnings("ignore:.*(near-chance|training-)")
train, bench = partial(rb.train, progress=False), partial(rb.bench, progress=False, workers=1)


def linear():
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))


def plain_loss(model, x, y, threat, generator, weight=1.0):
    return weight * cross_entropy(model(x), y)


def one_step(model, x, y, threat, generator):
    (gradient,) = torch.autograd.grad(cross_entropy(model(x.requires_grad_()), y), x)
    return threat.project(x + threat.eps * gradient.sign(), x)


def stages(folder, kind="train"):
    return len(list(folder.glob(f"stages/{kind}-*/result.json")))


def test_objects_give_the_figures_of_the_built_ins_that_they_imitate(tmp_path):
    grid = GRID | {"models": [linear], "defenses": ["standard", plain_loss], "attacks": ["fgsm", one_step]}
    report = bench(grid, out=tmp_path, set=SHORT | {"train.keep": "last"}, seeds=[3, 7])
    table = pd.DataFrame(report.records()).pivot(
        index=["defense", "seed"], columns="attack", values="accuracy"
    )
    assert table.loc["plain_loss"].equals(table.loc["standard"])
    assert table["one_step"].equals(table["fgsm"])
    assert (table["fgsm"] < table["clean"]).all()
    assert table.loc["standard"].index.tolist() == [3, 7]
    assert rb.load_report(tmp_path).records() == report.records()


def test_training_a_module_trains_a_copy_and_leaves_the_process_as_it_was(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = linear()
    before, random_state = module[1].weight.clone(), torch.get_rng_state()
    model = train(module, dataset=TensorDataset(X, Y), eps=0.1, defense=plain_loss, set=SHORT)
    assert not model.training
    assert (model(X).argmax(1) == Y).float().mean() > 0.7
    assert torch.equal(module[1].weight, before)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert list(tmp_path.iterdir()) == []


def test_the_call_and_the_command_share_a_stage(tmp_path):
    model = train(
        "lenet:width=0.1",
        dataset="digits",
        eps=0.1,
        defense="standard",
        out=tmp_path,
        set={"train.epochs": 1},
    )
    flags = ["--dataset=digits", "--eps=0.1", "--defense=standard", "--set=train.epochs=1", "--out", tmp_path]
    done = rbnas("train", "lenet:width=0.1", *flags)
    assert "0 computed, 1 reused" in done.err
    assert torch.equal(rb.load_model(done.out.strip())(X), model(X))


@pytest.mark.slow
def test_an_object_is_reused_only_while_it_is_the_same(tmp_path):
    module = linear()
    run = partial(train, module, dataset=(X, Y), eps=0.1, out=tmp_path, set=SHORT)
    for weight, expected in ((1.0, 1), (1.0, 1), (2.0, 2)):
        run(defense=partial(plain_loss, weight=weight))
        assert stages(tmp_path) == expected
    module[1].bias.data += 1
    run(defense=partial(plain_loss, weight=2.0))
    assert stages(tmp_path) == 3


def test_an_object_that_cannot_be_fingerprinted_is_never_reused(tmp_path):
    lock = threading.Lock()

    def guarded(model, x, y, threat, generator):
        with lock:
            return cross_entropy(model(x), y)

    for count in (1, 2):
        with pytest.warns(UserWarning, match="guarded cannot be fingerprinted"):
            train(linear, dataset=(X, Y), eps=0.1, defense=guarded, out=tmp_path, set=SHORT)
        assert stages(tmp_path) == count


def test_a_search_with_objects_gives_a_network_to_build_and_train(tmp_path):
    class Last:
        def __init__(self, choices, budget, seed):
            self.trials, self.choice = budget, tuple(options - 1 for options in choices)

        def ask(self):
            return self.choice

        recommend = ask

        def tell(self, choice, reward):
            pass

    def wide(channels, stride):
        return nn.Conv2d(channels, channels, 7, stride, 3)

    keys = {"search": SEARCH | {"ops": ["skip", wide]}, "network.channels": 3}
    found = rb.search(dataset=(X, Y), eps=0.1, strategy=Last, set=keys, progress=False)
    assert (3, 3, 7, 7) in [weight.shape for weight in rb.create_model(found, dataset="digits").parameters()]
    model = train(
        found, dataset=(X, Y), eps=0.1, defense="standard", set=SHORT | {"network.channels": 2}, out=tmp_path
    )
    (file,) = tmp_path.glob("stages/*/model.safetensors")
    assert (2, 2, 7, 7) in [weight.shape for weight in model.parameters()]
    assert torch.equal(rb.load_model(file, plugins=[wide])(X), model(X))


def test_a_recipe_fills_in_what_is_left_out_and_both_epochs_come_from_one_training(tmp_path):
    recipe = {
        "models": "lenet:width=0.1",
        "defenses": "standard",
        "eps": 0.2,
        "train": {"epochs": 50, "lr": 0.01},
    }
    grid = {
        "dataset": GRID["dataset"],
        "ranking_attack": "",
        "recipe": recipe,
        "judge_epochs": ["best", "last"],
    }
    records = bench(grid, out=tmp_path, set={"train.epochs": 2}).records()
    assert {(row["network"], row["defense"], row["eps"]) for row in records} == {
        ("lenet:width=0.1", f"dict ({epoch} epoch)", 0.2) for epoch in ("best", "last")
    }
    (spec,) = tmp_path.glob("stages/train-*/spec.json")
    assert '"lr":0.01' in spec.read_text() and '"epochs":2' in spec.read_text()


def test_a_failed_training_raises_with_its_cause():
    def broken(model, x, y, threat, generator):
        raise KeyError("my fault")

    with pytest.raises(RuntimeError, match="my fault"):
        train(linear, dataset=(X, Y), eps=0.1, defense=broken)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: train(linear, dataset=(X, Y), eps=0.1, defense=nn.CrossEntropyLoss()),
            r"must take \(model, x",
        ),
        (lambda: train(linear, dataset=(X, Y)), "Give eps, or a recipe"),
        (lambda: train(linear, dataset=(X, Y), eps=0.1, set={"eps": 0.2}), "argument of its own"),
        (lambda: train(linear, dataset=(X, Y), eps=0.1, set={"search.trials": 2}), "no effect"),
        (lambda: train(linear, dataset=(X, Y), eps=0.1, set={"train.epocs": 2}), "Did you mean 'epochs'"),
        (lambda: train(linear, dataset=(X, Y), eps=0.1, seed=-1), "whole numbers from 0"),
        (lambda: train(3, dataset=(X, Y), eps=0.1), "torch.nn.Module"),
        (lambda: bench(GRID | {"models": [linear], "dataset": (X, Y)}), '"train": ...'),
        (lambda: bench(GRID | {"models": [linear]}, workers=2), "only in this process"),
        (lambda: bench([1]), "dict of grid keys"),
    ],
)
def test_bad_arguments_are_explained(call, message):
    with pytest.raises(rb.InputError, match=message):
        call()


def test_a_grid_sees_through_a_mask_unless_told_not_to(tmp_path):
    class Rounding(nn.Sequential):
        def forward(self, x):
            return super().forward((x * 255).round() / 255)

    model = train(linear, dataset=(X, Y), eps=0.1, defense="standard", set=SHORT)
    grid = {
        "dataset": (X, Y),
        "eps": 0.1,
        "pretrained": True,
        "ranking_attack": "fgsm",
        "models": [model, Rounding(model)],
    }

    def accuracies(**keys):
        records = bench(grid | keys, out=tmp_path).records()
        return [row["accuracy"] for row in records if row["attack"] == "fgsm"]

    (plain, seen), (_, masked) = accuracies(), accuracies(see_through=False)
    assert seen == pytest.approx(plain, abs=0.02)
    assert masked > plain + 0.1


def test_training_in_l1_buys_robustness_in_l1():
    grid = {"dataset": "digits", "eps": 3, "norm": "l1", "models": ["lenet:width=0.25"], "test_images": 150}
    grid |= {"defenses": ["standard", "pgd:steps=2"], "ranking_attack": "pgd:steps=10"}
    train = {"epochs": 6, "optimizer": "adam", "lr": 0.005, "batch_size": 64, "held_out": 0}
    records = rb.bench(grid | {"train": train}, workers=1, progress=False).records()
    standard, defended = (record["accuracy"] for record in records if record["attack"] == "worst case")
    assert defended > standard + 0.05
