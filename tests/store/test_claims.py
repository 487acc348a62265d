import errno
import os
from unittest.mock import Mock

import pytest

from robustbench_nas.store.claims import ClaimedError, claim, holder
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder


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


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, 524])
def test_a_disk_without_locks_leaves_nothing_that_blocks_the_next_claim(tmp_path, monkeypatch, code):
    def unsupported(*_):
        raise OSError(code, "No locks")

    monkeypatch.setattr("fcntl.flock", unsupported)
    stage = StageFolder(tmp_path)
    # To the second claim, the first looks just like one whose process was killed.
    with claim(stage), claim(stage), RunFolder(tmp_path).plans_locked():
        assert holder(stage) is None


def test_a_holder_is_believed_where_the_lock_cannot_be_tried(tmp_path, monkeypatch):
    (tmp_path / "holder.txt").write_text("process 1")
    assert holder(StageFolder(tmp_path)) is None
    monkeypatch.setattr("filelock.FileLock.acquire", Mock(side_effect=OSError(errno.EROFS, "Read-only")))
    assert holder(StageFolder(tmp_path)) == "process 1"
