"""A run folder with every kind of stage, as the second release stored it. Never regenerate v2/."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import robustbench_nas as rb
from robustbench_nas.stages.specs import parse_spec
from robustbench_nas.store.run_folder import RunFolder
from tests.command import rbnas

STORED = Path(__file__).with_name("v2")
BENCH = ("bench", "--grid", "grid.toml", "--out", "run", "--workers", 1)
AUDIT = (*(STORED / "audit.txt").read_text().split(), "--out", "run")
FIXED = "--set=defaults=fixed"


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v2"))


def test_each_stored_spec_of_every_kind_still_has_its_key():
    # These are spelled otherwise today, and tests of their folders show that they are reused or read.
    migrated = ("distances", "corruptions")
    files = (
        file
        for file in STORED.parent.glob("v[123]/run/stages/*/spec.json")
        if not file.parent.name.startswith(migrated)
    )
    specs = {file.parent.name: parse_spec(file.read_bytes()) for file in files}
    assert [spec.key for spec in specs.values()] == list(specs)
    assert len({spec.kind for spec in specs.values()}) == 11


def test_the_folder_gives_its_leaderboard():
    def figures(text):
        (board,) = json.loads(text)["leaderboard"]
        # A row that only guesses no longer ranks, so the order may differ.
        return sorted(
            json.dumps([row[key] for key in ("network", "defense", "clean", "worst_case")], sort_keys=True)
            for row in board["rows"]
        )

    assert figures(rbnas("leaderboard", "run", "--json").out) == figures(Path("leaderboard.json").read_text())


@pytest.mark.parametrize(
    ("command", "counts"), [(BENCH, "2 computed, 23 reused"), (AUDIT, "0 computed, 16 reused")]
)
def test_with_fixed_defaults_only_distances_and_corruptions_are_computed_again(command, counts):
    assert counts in rbnas(*command, FIXED).err


@pytest.mark.slow
def test_the_checkpoint_of_an_averaged_training_resumes():
    training = Path("run/stages/train-5365059216ea2f2b")
    stored = json.loads((training / "result.json").read_text())["result"]["epochs"]
    (training / "result.json").unlink()
    shutil.copy("checkpoint.pt", training)
    assert rbnas(*BENCH, FIXED).code == 0
    assert "Resuming after epoch 1" in (training / "log.txt").read_text()
    first, second = json.loads((training / "result.json").read_text())["result"]["epochs"]
    assert (first, second["loss"]) == (stored[0], pytest.approx(stored[1]["loss"], rel=1e-2))


def test_its_distances_and_corruptions_reach_the_report():
    (distances,), (corruptions,) = (
        Path("run/stages").glob(f"{kind}-*") for kind in ("distances", "corruptions")
    )
    found, stored = (
        np.load(distances / "per-image.npz"),
        json.loads((corruptions / "result.json").read_text()),
    )
    details = {table.name: table.rows for table in rb.load_report("run", grid="grid").details}
    assert details["distances"][0].values["Median distance"].mean == np.median(found["distance"])
    kind, accuracies = next(iter(stored["result"]["accuracy"].items()))
    assert details["corruptions"][0].name == kind
    assert [details["corruptions"][0].values[str(level)].mean for level in range(1, 6)] == accuracies


def test_a_plan_of_format_2_names_its_targeted_attacks_only_by_their_columns():
    plan = json.loads(Path("run/plans/grid.json").read_text())
    attacks = plan["tables"][0]["rows"][0]["runs"][0]["attacks"]
    attacks["pgd (target 3)"] = next(iter(attacks.values()))
    Path("run/plans/grid.json").write_text(json.dumps(plan))
    assert RunFolder(Path("run"), "grid").manifest().tables[0].rows[0].runs[0].targeted == {
        "pgd (target 3)": "pgd"
    }
