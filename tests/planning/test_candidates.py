"""Choosing a row's settings on held-out training images."""

from collections import Counter

import numpy as np
import pytest
import torch

import robustbench_nas as rb
from robustbench_nas.core.errors import InputError
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.store.cleaning import unused_stages
from robustbench_nas.store.run_folder import RunFolder
from tests.training.helpers import DIGITS

GRID = {
    "eps": 0.1,
    "models": ["lenet:width=0.1"],
    "defenses": ["pgd"],
    "ranking_attack": "fgsm",
    "train": {"epochs": 1, "epoch_images": 640, "held_out": 30, "optimizer": "adam", "check_steps": 1},
    "candidates": {"train": {"lr": [1e-6, 0.02, 1e30]}, "defense": {"steps": 1}},
}


@pytest.fixture(scope="module", autouse=True)
def no_estimate():
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr("robustbench_nas.api.runs.Run.estimate", lambda *_: 0)
        yield


def bench(folder, shift=0, **keys):
    arrays = {}
    for split, moved in (("train", 0), ("test", shift)):
        images = DIGITS.load(split)
        arrays |= {
            f"x_{split}": images.batch(torch.arange(len(images)), "cpu").numpy(),
            f"y_{split}": ((images.labels + moved) % 10).numpy(),
        }
    np.savez(folder / "data.npz", **arrays)
    return rb.bench(
        GRID | {"dataset": folder / "data.npz"} | keys, out=folder / "run", workers=1, progress=False
    )


@pytest.fixture(scope="module")
def chosen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("candidates")
    return folder, bench(folder, seeds=2)


def test_only_the_winner_faces_the_test_set_and_a_candidate_may_fail(chosen):
    folder, report = chosen
    (row,), run = report.tables[0].rows, RunFolder(folder / "run")
    assert row.selection.winner == "lr=0.02, steps=1" and row.clean.seeds == 2 and row.clean.mean > 0.2
    assert "diverged" in row.selection.candidates["lr=1e+30, steps=1"].failure
    assert Counter(key.partition("-")[0] for key in run.stored_keys()) == {
        "candidate": 3,
        "chosen": 2,
        "train": 1,
        "evaluate": 4,
    }
    assert not unused_stages(run)
    assert (
        "lr=0.02, steps=1, the best of 3 candidates on 30 held-out training images"
        in (folder / "run/report/table.tex").read_text()
    )
    assert "lr=0.02, steps=1 (chosen)" in (folder / "run/report/details/candidates.md").read_text()


def test_each_seed_is_the_plain_training_with_the_winners_settings(chosen, tmp_path):
    bench(tmp_path, seeds=2, candidates={}, defenses=["pgd:steps=1"], train=GRID["train"] | {"lr": 0.02})
    for seed in (0, 1):
        plain, found = (
            rb.load_model(folder / "run", seed=seed).state_dict() for folder in (tmp_path, chosen[0])
        )
        torch.testing.assert_close(found, plain, rtol=0, atol=0)


def test_a_label_names_what_rbnas_chose_for_that_candidate_alone(tmp_path):
    train = {"epochs": 1, "epoch_images": 64, "held_out": 10}
    report = bench(
        tmp_path, defenses=["standard"], train=train, candidates={"train": {"batch_size": [8, 32]}}
    )
    first, second = report.tables[0].rows[0].selection.candidates
    assert first.startswith("batch_size=8 (with lr=") and second.startswith("batch_size=32 (with lr=")


def test_other_test_labels_cannot_change_the_winner(chosen, tmp_path):
    (before,), (after,) = chosen[1].tables[0].rows, bench(tmp_path, shift=1).tables[0].rows
    assert after.clean.mean < 0.1  # On these labels, the network that learned nothing would do better.
    assert after.selection == before.selection
    assert after.models[0] == before.models[0]


@pytest.mark.slow
def test_candidates_serve_searched_networks_both_epochs_and_black_box_copies(tmp_path):
    search = {"space": "residual:max_multiply_adds=2e4", "scorer": "parameters", "trials": 2}
    keys = {
        "strategies": ["random"],
        "models": [],
        "search": search,
        "judge_epochs": ["best", "last"],
        "attacks": ["fgsm (black-box)"],
    }
    report = bench(tmp_path, seeds=[1], candidates={"defense": {"steps": [1, 2]}}, **keys)
    assert {record["status"] for record in report.records()} == {"done"}
    assert [len(row.selection.candidates) for row in report.tables[0].rows] == [2, 2]


@pytest.mark.parametrize(
    ("keys", "hint"),
    [
        ({"candidates": {"train": {"lrr": [1]}}}, "Did you mean 'lr'"),
        ({"candidates": {"train": {"lr": [0.1, -1]}}}, "candidate lr=-1.*greater than 0"),
        ({"candidates": {"train": {"lr": []}}}, "at least 1"),
        ({"candidates": {"defense": {"beta": [1]}}}, "candidate beta=1.*beta"),
        ({"candidates": {"model": {"width": [1]}}}, "set twice"),
        ({"candidates": {"train": {"held_out": [10, 20]}}, "train": {}}, "judged alike"),
        ({"candidates": {"train": {"lr": [0.1] * 11, "clip": [1] * 11}}}, "the limit is 100"),
        ({"train": {"held_out": 0}}, "no images to compare"),
        ({"train": {"lr": 0.1}}, "takes its place"),
    ],
)
def test_candidates_that_cannot_work_are_refused(tmp_path, keys, hint):
    with pytest.raises(InputError, match=hint):
        bench(tmp_path, **keys)


@pytest.mark.parametrize(
    "table",
    [
        'sweep = [0.001, 0.03, 1]\ntrain.lr = "{x}"',
        'sweep = [0, 0.0005]\ntrain.weight_decay = "{x}"',
        "candidates.train.lr = [0.001, 0.03, 1]",
    ],
)
def test_the_values_of_a_sweep_or_of_candidates_share_one_optimiser(table, tmp_path):
    (tmp_path / "g.toml").write_text(
        f'dataset = "digits"\neps = 0.1\nmodels = ["fastnet"]\n[tables.one]\n{table}'
    )
    specs = make_plan(load_grid(str(tmp_path / "g.toml")), (), None).specs.values()
    settings = {
        getattr(spec, "training", spec).settings for spec in specs if spec.kind in ("train", "candidate")
    }
    assert len(settings) > 1 and len({one.optimizer for one in settings}) == 1
