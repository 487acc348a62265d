"""A run folder with candidates, parts of batches and proofs, in format 3. Never regenerate v3/."""

import json
import shutil
from pathlib import Path

import robustbench_nas as rb
from tests.command import rbnas


def test_the_folder_gives_its_leaderboard_and_its_model_and_is_reused(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("v3"), tmp_path / "v3"))
    before, now = (
        json.loads(text)["leaderboard"][0]["rows"][0]
        for text in (Path("leaderboard.json").read_text(), rbnas("leaderboard", "run", "--json").out)
    )
    del before["rank"], before["tied_with_above"]
    withdrawn = now.pop("certified")
    assert before.pop("certified")["mean"] > 0 and withdrawn["mean"] is None
    assert "withdrawn-proof" in [warning["code"] for warning in now.pop("warnings")]
    assert not before.pop("warnings") and before.items() <= now.items()
    assert not rb.load_model("run", row="interval-net:width=0.1 + ibp", seed=1).training
    assert "2 computed, 8 reused" in rbnas("bench", "--grid=grid.toml", "--out=run", "--workers=1").err
    assert rb.load_report("run").leaderboard[0].rows[0].certified.mean > 0
