"""A run folder with chosen and fixed defaults and a checkpoint, from 66e8e12. Never regenerate v4/."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import robustbench_nas as rb
from tests.command import rbnas

BENCH = ("bench", "--grid=grid.toml", "--out=run", "--workers=1")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("v4"), tmp_path / "v4"))


def test_the_folder_gives_its_leaderboard():
    def figures(text):
        (board,) = json.loads(text)["leaderboard"]
        return [[row[key] for key in ("network", "defense", "clean", "worst_case")] for row in board["rows"]]

    assert figures(rbnas("leaderboard", "run", "--json").out) == figures(Path("leaderboard.json").read_text())


def test_its_models_give_their_logits():
    tables, expected = json.loads(Path("run/run.json").read_text())["tables"], {}
    stored, x = json.loads(Path("logits.json").read_text()), torch.linspace(0, 1, 64).view(1, 1, 8, 8)
    for row in (row for table in tables for row in table["rows"]):
        model = rb.load_model("run", row=f"{row['network']} + {row['defense']}")
        expected[row["runs"][0]["model"]] = pytest.approx(model(x)[0].tolist(), abs=1e-4)
    assert stored == expected


def test_its_checkpoint_resumes():
    training = Path("run/stages/train-e9c5b87ece7195fc")
    stored = json.loads((training / "result.json").read_text())["result"]["epochs"]
    (training / "result.json").unlink()
    shutil.copy("checkpoint.pt", training)
    assert rbnas(*BENCH, "--only=resumed").code == 0
    assert "Resuming after epoch 1" in (training / "log.txt").read_text()
    first, second = json.loads((training / "result.json").read_text())["result"]["epochs"]
    assert (first, second["loss"]) == (stored[0], pytest.approx(stored[1]["loss"], rel=0.05))
