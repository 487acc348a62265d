import os

import pytest

from robustbench_nas.core import digests
from robustbench_nas.core.errors import InputError
from robustbench_nas.store.run_folder import RunFolder
from tests.store.stages import store

SIZE = digests.SMALLEST_REMEMBERED
BAD_DIGESTS = {
    "binary": lambda file: file.write_bytes(b"\xff\xfe\0"),
    "empty": lambda file: file.write_bytes(b""),
    "CRLF": lambda file: file.write_bytes(file.read_bytes() + b"\r\n"),
    "other digits": lambda file: file.write_text("0" * 16),
    "missing": lambda file: file.unlink(),
    "folder": lambda file: (file.unlink(), file.mkdir()),
}


@pytest.fixture
def family(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    run = RunFolder(tmp_path / "run")
    parent = store(run, "parent", b"a" * SIZE)
    return parent, store(run, "child", parents=["parent"])


def test_a_damaged_file_is_noticed_even_with_its_size_and_time_kept(family):
    parent, child = family
    assert (parent.why_unfinished(), bool(parent.record())) == (None, True)
    before = parent.model_file.stat()
    parent.model_file.write_bytes(b"a" * (SIZE - 1) + b"b")
    os.utime(parent.model_file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert (parent.why_unfinished(), parent.record()) == ("its model file is damaged", None)
    assert child.record(), "it was made from the whole file"


def test_a_file_is_hashed_once_for_reading_and_afresh_for_use(family, monkeypatch):
    parent, _ = family
    monkeypatch.setattr(digests, "SETTLED_NANOSECONDS", -1)
    assert parent.record()
    monkeypatch.setattr(digests, "_hash", lambda _: "f" * 16)  # The disk rots, and no time changes.
    assert parent.record()
    with pytest.raises(InputError, match="is damaged"):
        parent.digest()
    assert parent.record() is None


@pytest.mark.parametrize("spoil", BAD_DIGESTS.values(), ids=BAD_DIGESTS)
def test_a_bad_digest_file_loses_no_result_and_hides_no_damage(family, spoil):
    parent, child = family
    whole = parent.digest()
    spoil(parent.digest_file)
    assert parent.record() and child.record()
    assert parent.digest() == whole
    parent.model_file.write_bytes(b"b" * SIZE)
    assert parent.record() is None
    parent.write_digest(parent.model_file)
    assert parent.record()
    assert "made from has changed" in child.why_unfinished()


def test_a_stage_that_never_ran_has_no_reason_and_a_lost_file_is_one(family, tmp_path):
    parent, _ = family
    assert RunFolder(tmp_path).stage("train-" + "0" * 16).why_unfinished() is None
    parent.model_file.unlink()
    assert parent.why_unfinished() == "its model file is missing"


def test_another_epochs_weights_are_checked_without_costing_the_training(family):
    parent, _ = family
    spare = parent.model_file.with_stem("last")
    spare.write_bytes(b"whole")
    parent.write_digest(parent.model_file)
    assert not parent.is_damaged(spare)
    spare.write_bytes(b"holes")
    assert parent.is_damaged(spare) and parent.record()
