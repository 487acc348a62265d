"""A run folder with every kind of stage, as the second release stored it. Never regenerate v2/."""

import json
import shutil
from pathlib import Path

import pytest

from robustbench_nas.stages.specs import SPEC, Spec
from tests.command import rbnas

STORED = Path(__file__).with_name("v2")
BENCH = ("bench", "--grid", "grid.toml", "--out", "run", "--workers", 1)
AUDIT = (*(STORED / "audit.txt").read_text().split(), "--out", "run")
FIXED = "--set=defaults=fixed"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v2"))


def test_each_stored_spec_of_every_kind_still_has_its_key():
    files = STORED.parent.glob("v*/run/stages/*/spec.json")
    specs = {file.parent.name: SPEC.validate_json(file.read_bytes()) for file in files}
    assert [spec.key for spec in specs.values()] == list(specs)
    assert {type(spec) for spec in specs.values()} == set(Spec.__args__)


def test_the_folder_gives_its_leaderboard():
    def figures(text):
        (board,) = json.loads(text)["leaderboard"]
        return [(row["network"], row["defense"], row["clean"], row["worst_case"]) for row in board["rows"]]

    assert figures(rbnas("leaderboard", "run", "--json").out) == figures(Path("leaderboard.json").read_text())


@pytest.mark.parametrize(("command", "stages"), [(BENCH, 25), (AUDIT, 16)])
def test_with_fixed_defaults_every_stage_is_reused(command, stages):
    assert f"0 computed, {stages} reused" in rbnas(*command, FIXED).err


@pytest.mark.parametrize(("command", "stage"), [(BENCH, "search abandit"), (AUDIT, "train network 1")])
def test_without_them_the_command_names_the_step_and_what_would_run_again(command, stage):
    (line,) = (line for line in rbnas(*command, "--dry-run").out.splitlines() if "defaults=fixed" in line)
    assert stage in line


def test_the_checkpoint_of_an_averaged_training_resumes():
    training = Path("run/stages/train-5365059216ea2f2b")
    stored = json.loads((training / "result.json").read_text())["result"]["epochs"]
    (training / "result.json").unlink()
    shutil.copy("checkpoint.pt", training)
    assert rbnas(*BENCH, FIXED).code == 0
    assert "Resuming after epoch 1" in (training / "log.txt").read_text()
    first, second = json.loads((training / "result.json").read_text())["result"]["epochs"]
    assert (first, second["loss"]) == (stored[0], pytest.approx(stored[1]["loss"], rel=1e-2))
