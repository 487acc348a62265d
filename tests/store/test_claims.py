import os

import pytest

from robustbench_nas.store.claims import ClaimedError, claim, holder
from robustbench_nas.store.run_folder import StageFolder


def test_a_stage_has_one_holder_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "17")
    stage = StageFolder(tmp_path / "stage")
    assert holder(stage) is None
    with claim(stage):
        with pytest.raises(ClaimedError), claim(stage):
            pass
        assert holder(stage).startswith(f"process {os.getpid()} on ")
        assert holder(stage).endswith(", Slurm job 17")
    assert holder(stage) is None


def test_a_claim_clears_killed_writes_but_not_another_commands_spec(tmp_path):
    checkpoint, spec = tmp_path / ".checkpoint.pt.1f.partial", tmp_path / ".spec.json.1f.partial"
    checkpoint.touch()
    spec.touch()
    with claim(StageFolder(tmp_path)):
        assert (checkpoint.exists(), spec.exists()) == (False, True)
