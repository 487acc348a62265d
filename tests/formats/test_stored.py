"""What format 1 stored must open in every later version. Never regenerate v1/: add a migration instead."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import robustbench_nas as rb
from robustbench_nas.plugins.components import resolve
from tests.command import rbnas

STORED = Path(__file__).with_name("v1")


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(STORED / "run", tmp_path / "run")


def bench(run):
    return rbnas(
        "bench", "--grid", STORED / "grid.toml", "--out", run, "--workers", 1, "--set=defaults=fixed"
    )


def test_the_run_folder_gives_its_figures(run):
    (row,) = json.loads(rbnas("leaderboard", run, "--json").out)["leaderboard"][0]["rows"]
    assert (row["clean"]["mean"], row["worst_case"]["mean"]) == (0.7, 0.35)
    assert "5 done" in rbnas("status", run).out


def test_the_grid_finds_its_stages_done(run):
    assert "0 computed, 5 reused" in bench(run).err


def test_every_released_plugin_resolves_to_what_its_keys_were_made_of():
    for kind, released in json.loads((STORED / "plugins.json").read_text()).items():
        if kind == "attacks":  # Its stored outcomes are computed again. No search or training depends on it.
            released["cascade"]["version"] = "3"
        assert {text: resolve(kind, text).model_dump(exclude={"path"}) for text in released} == released


@pytest.mark.parametrize("pattern", ["run/stages/*/genotype.json", "spaces/residual.json"])
def test_the_genotype_builds(pattern):
    model = rb.create_model(str(next(STORED.glob(pattern))), dataset="digits")
    assert model(torch.rand(2, 1, 8, 8)).shape == (2, 10)


@pytest.mark.parametrize("space", ["darts", "residual"])
def test_a_model_of_another_space_gives_its_logits(space):
    logits = rb.load_model(STORED / f"spaces/{space}.safetensors")(torch.linspace(0, 1, 64).view(1, 1, 8, 8))
    expected = json.loads((STORED / "spaces/logits.json").read_text())[space]
    assert logits[0].tolist() == pytest.approx(expected, abs=2e-4)


def test_the_model_gives_its_logits_and_its_attacker_attacks():
    file, x = next(STORED.glob("run/stages/*/model.safetensors")), torch.linspace(0, 1, 64).view(1, 1, 8, 8)
    model = rb.load_model(file)
    assert model(x)[0].tolist() == pytest.approx(json.loads((STORED / "logits.json").read_text()), abs=1e-3)
    result = rb.evaluate(model, x, model(x).argmax(1), eps=0.5, attacks=[f"learned:file={file}"])
    assert (result.clean_accuracy, result.robust_accuracy) == (1, 0)


def test_the_checkpoint_resumes(run):
    training = next(run.glob("stages/train-*"))
    first_epoch = json.loads((training / "result.json").read_text())["result"]["epochs"][0]
    (training / "result.json").unlink()
    shutil.copy(STORED / "checkpoint.pt", training)
    assert bench(run).code == 0
    assert "Resuming after epoch 1" in (training / "log.txt").read_text()
    assert json.loads((training / "result.json").read_text())["result"]["epochs"][0] == first_epoch
