import json
import shutil
from pathlib import Path
from typing import get_args

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import robustbench_nas as rb
from robustbench_nas.core.genotype import GenotypeNetwork, NetworkSize
from robustbench_nas.models.building import build_network
from robustbench_nas.models.cost import count_multiply_adds, count_parameters
from robustbench_nas.models.zoo.residual import Head
from robustbench_nas.plugins.components import resolve
from robustbench_nas.plugins.registry import available
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.spaces.opening import open_space
from robustbench_nas.searching.spaces.residual import Residual
from tests.command import rbnas

PLUGINS = Path(__file__).with_name("plugins.py")
QUICK = {"train.epochs": 1, "train.epoch_images": 64, "train.batch_size": 32, "train.held_out": 32}
GRID = {"dataset": "digits", "eps": 0.1, "test_images": 20, "ranking_attack": "fgsm", "defenses": "fgsm-rs"}


def info(side=32):
    return rb.DataInfo(name="d", channels=3, height=side, width=side + 1, classes=7, mean=[0.5], std=[0.2])


def drawn(space, seed, data):
    genotype = open_space(resolve("spaces", space), SearchSettings(), data).drawn(seed)
    return build_network(GenotypeNetwork(genotype=genotype, size=NetworkSize()), data, seed=0)


def found(space, scorer="parameters", strategy="random", **keys):
    keys = {"search.space": space, "search.scorer": scorer, "search.trials": 3} | keys
    return rb.search(dataset="digits", eps=0.1, strategy=strategy, set=keys, progress=False)


@settings(max_examples=12)
@given(st.integers(0, 10**6), st.sampled_from([3, 9, 32]))
@pytest.mark.slow
def test_a_residual_network_uses_most_of_its_cap_and_no_more(seed, side):
    network = drawn("residual:max_multiply_adds=4e6", seed, info(side))
    assert network.multiply_adds(side, side + 1) == count_multiply_adds(network, (3, side, side + 1))
    assert 2e6 < count_multiply_adds(network, (3, side, side + 1)) <= 4e6
    assert network(torch.rand(2, 3, side, side + 1)).shape == (2, 7)


@pytest.mark.parametrize("side", [1, 7, 28, 70])
@pytest.mark.parametrize("head", get_args(Head))
def test_every_head_trains_on_images_of_any_size(head, side):
    space = Residual(info(side), max_multiply_adds=2e6)
    chosen = {decision: options[0] for decision, options in space.decisions.items()} | {"head": head}
    network = space.network(space.genotype(chosen))
    network(torch.rand(2, 3, side, side + 1)).square().sum().backward()
    assert all(weight.grad.any() for weight in network.parameters())
    assert network.multiply_adds(side, side + 1) == count_multiply_adds(network, (3, side, side + 1)) <= 2e6


def test_a_cap_that_one_choice_fits_is_met_by_all():
    for seed in range(4):
        assert drawn("residual:max_multiply_adds=4500", seed, info(8)).multiply_adds(8, 9) <= 4500


@pytest.mark.slow
def test_both_caps_hold_even_where_blocks_have_to_go():
    for seed in range(4):
        network = drawn("residual:max_multiply_adds=1e6,max_parameters=900,max_blocks=6", seed, info())
        assert count_parameters(network) <= 900
        assert count_multiply_adds(network, (3, 32, 33)) <= 1e6


@pytest.mark.parametrize(
    ("keys", "reason"),
    [
        ({"space": "residul"}, "Did you mean 'residual'"),
        ({"space": "residual:max_parameters=10"}, "too low"),
        ({"space": "residual", "scorer": "shared-weights"}, "Only the paper's cells"),
        ({"space": "residual", "search.max_parameters": 5000}, "residual:max_parameters=5000"),
        ({"space": "residual", "search.channels": 4}, "describes the paper's cells"),
        ({"space": "residual", "network.channels": 4}, "no effect"),
        ({"space": "residual", "search.lr": 0.1}, "trains nothing"),
    ],
)
def test_settings_that_cannot_work_are_refused_before_any_trial(keys, reason):
    with pytest.raises(rb.InputError, match=reason):
        found(**keys)


@pytest.mark.parametrize("strategy", [name for name in available("strategies") if name != "tpe"])
def test_every_strategy_runs_on_a_users_space(strategy):
    assert (
        found(f"{PLUGINS}:Widths", strategy=strategy, **{"search.trials": 12}).genotype.values["hidden"] > 4
    )


def test_a_darts_search_also_writes_the_text_and_finds_a_network_of_the_usual_size(tmp_path):
    keys = ["space=darts:nodes=2", "scorer=naswot", "trials=2", "cells=3", "channels=2"]
    flags = [f"--set=search.{key}" for key in keys]
    path = Path(rbnas("search", "--dataset=digits", "--eps=0.1", "--out", tmp_path, *flags).out.strip())
    from_json, from_text = (
        rb.create_model(file, dataset="digits") for file in (path, path.with_suffix(".txt"))
    )
    assert len(from_json.model.cells) == 20
    assert repr(from_json) == repr(from_text)


def test_the_op_none_leaves_its_edge_out():
    keys = {"search.ops": ["none"], "search.cells": 2, "search.reductions": [1], "search.nodes": 1}
    model = rb.create_model(found("nodes", **keys), dataset="digits").eval()
    assert torch.equal(*model(torch.rand(2, 1, 8, 8)))


@pytest.mark.parametrize(
    ("kind", "name", "words"),
    [
        ("space", "Widths", "keeps its contract"),
        ("space", "OneClassShort", "not (2, 10)"),
        ("space", "Moody", "another genotype"),
        ("space", "WithClasses", "numbers, texts and lists"),
        ("scorer", "wide", "keeps its contract"),
        ("scorer", "not_a_number", "not one finite number"),
    ],
)
def test_check_says_what_is_wrong_with_a_users_space_or_scorer(kind, name, words):
    done = rbnas("check", f"{PLUGINS}:{name}", "--kind", kind)
    assert words in " ".join(done.out.split())
    assert done.code == (0 if "keeps" in words else 1)


@pytest.mark.slow
def test_a_users_space_and_scorer_run_in_a_grid_on_workers_and_their_files_reopen(tmp_path):
    mine = Path(shutil.copy(PLUGINS, tmp_path / "mine.py"))
    search = {"space": f"{mine}:Widths:most=24", "scorer": f"{mine}:wide", "trials": 8}
    grid = GRID | {"strategies": "random", "search": search}
    report = rb.bench(grid, set=QUICK, out=tmp_path / "run", workers=2, progress=False)
    assert {record["status"] for record in report.records()} == {"done"}
    (model_file,) = tmp_path.glob("run/stages/*/model.safetensors")
    (genotype,) = tmp_path.glob("run/stages/*/genotype.json")
    assert json.loads(genotype.read_text())["values"]["hidden"] == 24
    assert str(tmp_path) not in genotype.read_text()
    assert rb.load_model(model_file, plugins=[f"{mine}:Widths"]).model[1].out_features == 24

    # Beside its space, the genotype is a model. A change to that space trains it again.
    keys = {"dataset": "digits", "eps": 0.1, "set": QUICK, "out": tmp_path / "again", "progress": False}
    rb.train(shutil.copy(genotype, tmp_path), **keys)
    mine.write_text(mine.read_text().replace('values["hidden"]', '2 * values["hidden"]'))
    assert rb.train(tmp_path / "genotype.json", **keys).model[1].out_features == 48


def test_a_model_file_does_not_run_a_space_that_the_user_has_not_named(tmp_path, monkeypatch):
    rb.train(found(f"{PLUGINS}:Widths"), dataset="digits", eps=0.1, set=QUICK, out=tmp_path, progress=False)
    monkeypatch.setattr("robustbench_nas.plugins.components._trusted", {})
    with pytest.raises(rb.InputError, match="needs the space"):
        rb.load_model(next(tmp_path.glob("stages/*/model.safetensors")))


@pytest.mark.parametrize(
    "keys",
    [
        {"search.space": "residual:max_multiply_adds=3e4,stages=2"},
        {"search.space": "darts:nodes=2", "search.channels": 2, "search.cells": 2, "network.channels": 2},
    ],
)
@pytest.mark.filterwarnings("ignore:training-")
@pytest.mark.slow
def test_a_users_op_enters_a_built_in_space_and_its_network_trains_and_reopens(tmp_path, keys):
    (tmp_path / "mine.py").write_text(
        "from torch import nn\nclass Mine(nn.Conv2d):\n    pass\n"
        "def op(channels, stride): return Mine(channels, channels, 3, stride, 1)"
    )

    def has_the_op(model):
        return any(type(part).__name__ == "Mine" for part in model.modules())

    def prefers_the_op(model, x, y, threat, generator):
        return float(has_the_op(model))

    op = f"{tmp_path / 'mine.py'}:op"
    keys = keys | {"search.more_ops": op, "search.scorer": prefers_the_op, "search.trials": 8}
    network = rb.search(dataset="digits", eps=0.1, strategy="random", set=keys, progress=False)
    assert network.ops == [op]
    rb.train(network, dataset="digits", eps=0.1, defense="standard", set=QUICK, out=tmp_path, progress=False)
    (file,) = tmp_path.glob("stages/train-*/model.safetensors")
    assert has_the_op(rb.load_model(file, plugins=[op]))
