import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import robustbench_nas as rb
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.store.run_folder import RunFolder
from tests.command import TINY_GRID, rbnas


@pytest.fixture
def bench(tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_GRID)
    return lambda *flags, out="run": rbnas(
        "bench", "--grid", tmp_path / "tiny.toml", "--out", tmp_path / out, "--workers", 1, *flags
    )


def test_a_second_run_computes_nothing_and_a_new_attack_only_itself(bench, tmp_path):
    first, second = bench(), bench()
    assert (first.code, second.code) == (0, 0)
    assert "5 computed, 0 reused" in first.err
    assert "0 computed, 5 reused" in second.err
    assert first.out == second.out
    assert "abandit" in (tmp_path / "run" / "report" / "table.md").read_text()
    assert "1 computed, 5 reused" in bench("--set", 'attacks=["fgsm", "bim"]').err


def test_a_dry_run_estimates_and_writes_nothing(bench, tmp_path):
    result = bench("--dry-run")
    assert result.code == 0
    assert re.search(r"table +5 +[\d.]+ [MG]FLOP +\d+ MB +0:00:", result.out)
    assert "search abandit" not in result.out and "search abandit" in bench("--every-stage").out
    assert "Estimated time" in result.out
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("key", "warns"), [("train.lr", True), ("profiles.demo.train.lr", False)])
def test_a_key_that_an_inherited_profile_replaces_is_named(bench, tmp_path, key, warns):
    grid = f'extends = "paper_tables"\nsetup = "mnist"\nmodels = ["LeNet"]\n{key} = 0.5'
    (tmp_path / "tiny.toml").write_text(grid)
    result = bench("--profile", "demo", "--dry-run")
    assert (result.code, "replaces your train.lr" in result.err) == (0, warns)


def test_a_plan_of_many_hours_needs_consent_and_names_the_other_profiles(bench, tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_GRID + "[profiles.quick]")
    result = bench("--set", "train.epochs=100000000")
    assert result.code == 2
    assert "--profile quick" in result.err
    assert "--yes" in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "flags",
    [["--set", "eps=8"], ["--set", "defenses=[red]"], ["--only", "x"], ["--device", "gpu"], ["--gpus", "1"]],
)
def test_bad_input_is_one_line_and_exit_code_2_before_any_work(bench, tmp_path, flags):
    result = bench(*flags)
    assert (result.code, result.out, result.err.count("\n")) == (2, "", 1)
    assert not (tmp_path / "run").exists()


def test_a_broken_defense_fails_its_own_row_and_the_rest_go_on(bench, install_plugin):
    install_plugin("bad_defense", "def make():\n    return lambda *_: 1 / 0", defenses={"bad": "make"})
    result = bench("--set", 'defenses=["bad", "standard"]')
    assert result.code == 1
    assert "5 computed, 0 reused, 1 failed, 3 skipped" in result.err
    assert "failed" in result.out


def test_a_diverged_training_is_reported_as_diverged(bench):
    result = bench("--set", "train.lr=1e30", "--set", "train.clip=0")
    assert result.code == 1
    assert "diverged" in result.out


@pytest.mark.slow
def test_tables_run_one_at_a_time_add_up_to_one_report(bench, tmp_path):
    (tmp_path / "tiny.toml").write_text(TINY_GRID + '[tables.a]\n[tables.b]\nattacks = ["bim (black-box)"]')
    assert "6 computed" in bench("--only", "b").err
    assert "1 computed, 4 reused" in bench("--only", "a").err
    assert [table.name for table in RunFolder(tmp_path / "run").manifest().tables] == ["a", "b"]
    assert re.search("--only b && .* --only a$", RunFolder(tmp_path / "run").manifest().command)


def test_a_users_checkpoint_is_a_row_and_new_weights_are_new_work(bench, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\ndef make():\n    return nn.Sequential(nn.Flatten(), nn.Linear(64, 10))"
    )
    (tmp_path / "tiny.toml").write_text(
        'dataset = "digits"\neps = 0.1\nranking_attack = "fgsm"\nmodels = ["net.py:make"]\nweights = "w.pt"'
    )
    labels = open_dataset(resolve_dataset("digits"), None).load("test").labels
    for always in (3, 7):
        torch.save({"1.weight": torch.zeros(10, 64), "1.bias": torch.eye(10)[always]}, tmp_path / "w.pt")
        assert "3 computed" in bench().err
        run = RunFolder(tmp_path / "run")
        clean = run.stage(run.manifest().tables[0].rows[0].runs[0].clean).record().result
        assert clean.mask.bit_count() == (labels == always).sum()


def test_a_table_left_out_by_only_keeps_no_figure_of_replaced_weights(bench, tmp_path):
    (tmp_path / "tiny.toml").write_text(
        'dataset = "digits"\neps = 0.1\ntest_images = 8\nranking_attack = "fgsm"\n'
        'models = ["lenet:width=0.25"]\nweights = "w.pt"\n[tables.a]\n[tables.b]'
    )
    for seed, flags in enumerate([(), ("--only", "a")]):
        model = rb.create_model("lenet:width=0.25", dataset="digits", seed=seed)
        torch.save(model.model.state_dict(), tmp_path / "w.pt")
        assert "3 computed" in bench(*flags).err
    (row,) = json.loads(rbnas("leaderboard", tmp_path / "run", "--json").out)["leaderboard"][0]["rows"]
    assert row["tables"] == ["a", "b"]


def test_a_table_that_can_no_longer_be_planned_leaves_the_report_with_a_warning(bench, tmp_path, caplog):
    (tmp_path / "tiny.toml").write_text(
        'dataset = "digits"\neps = 0.1\ntest_images = 8\nranking_attack = "fgsm"\n'
        'models = ["lenet:width=0.25"]\ntables.a.weights = "a.pt"\ntables.b.weights = "b.pt"'
    )
    for name in "ab":
        torch.save(
            rb.create_model("lenet:width=0.25", dataset="digits").state_dict(), tmp_path / f"{name}.pt"
        )
    bench()
    (tmp_path / "b.pt").unlink()
    assert bench("--only", "a").code == 0
    assert re.search("leaves out b.*b.pt", caplog.text)


def test_a_lost_model_is_attacked_again_only_if_its_successor_differs(bench, tmp_path, monkeypatch):
    bench()
    (model,) = tmp_path.glob("run/stages/*/model.safetensors")
    model.unlink()
    assert "1 computed, 4 reused" in bench().err
    model.unlink()
    # Stands in for other hardware.
    monkeypatch.setattr("robustbench_nas.training.settings.LoopSettings.learning_rate", lambda *_: 0.001)
    assert "4 computed, 1 reused" in bench().err


@pytest.mark.slow
def test_a_defense_that_draws_from_numpy_or_python_repeats(bench, tmp_path, install_plugin):
    source = (
        "import random, numpy\n"
        "def make():\n    return lambda model, x, *_: model(x * random.random() * numpy.random.rand()).std()"
    )
    install_plugin("noisy_defense", source, defenses={"noisy": "make"})
    for out in ("first", "second"):
        bench("--set", "defenses=noisy", out=out)
    first, second = tmp_path.glob("*/stages/*/model.safetensors")
    assert first.read_bytes() == second.read_bytes()


def test_training_needs_no_test_images(tmp_path):
    np.savez(tmp_path / "mine.npz", x_train=torch.rand(40, 1, 8, 8), y_train=np.arange(40) % 2)
    flags = ["--dataset", tmp_path / "mine.npz", "--eps", 0.3, "--out", tmp_path, "--set=train.epochs=1"]
    result = rbnas("train", "lenet:width=0.25", "--defense", "pgd:steps=2,step=0.001", *flags)
    assert result.code == 0, result.err
    assert "training-short-reach" in result.err


def test_search_then_train_give_a_model_that_loads(tmp_path):
    common = ["--dataset", "digits", "--eps", "0.1", "--out", tmp_path]
    search = [
        "space=edges",
        "trials=2",
        "cells=1",
        "reductions=[]",
        "channels=2",
        "epoch_images=8",
        "held_out=8",
    ]
    found = rbnas("search", *common, *(f"--set=search.{setting}" for setting in search))
    assert len(json.loads(Path(found.out.strip()).read_text())["cells"]) == 1
    train = [
        "train.epochs=1",
        "train.epoch_images=8",
        "train.held_out=8",
        "network.channels=2",
        "network.cells=2",
    ]
    trained = rbnas("train", found.out.strip(), *common, *(f"--set={setting}" for setting in train))
    assert rb.load_model(trained.out.strip())(torch.rand(3, 1, 8, 8)).shape == (3, 10)


@pytest.mark.slow
def test_help_list_and_reports_never_import_torch(bench, tmp_path):
    bench()
    run = str(tmp_path / "run")
    for arguments in (["--help"], ["list", "--json"], ["leaderboard", run], ["report", run], ["status", run]):
        command = [sys.executable, "-X", "importtime", "-m", "robustbench_nas", *arguments]
        result = subprocess.run(command, capture_output=True, text=True, check=True)
        imported = {line.rsplit("|", 1)[-1].strip() for line in result.stderr.splitlines()}
        assert "typer" in imported
        assert not imported & {"torch", "sklearn"}
        assert arguments[0] == "report" or "matplotlib" not in imported
