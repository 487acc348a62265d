import errno
import os

import pytest

from robustbench_nas.store.atomic import remove_leftovers, write_atomically


def test_a_write_that_meets_a_full_disk_keeps_the_old_file_and_names_it(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    file = tmp_path / "new folder" / "result.json"
    write_atomically(file, "old é")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space left") as error:
        write_atomically(file, b"new")
    assert (error.value.errno, error.value.filename) == (errno.ENOSPC, str(file))
    assert (list(file.parent.iterdir()), file.read_bytes()) == ([file], "old é".encode())


def test_leftovers_go_unless_someone_may_still_be_writing_them(tmp_path):
    locked, fresh, old, other = (
        tmp_path / name for name in (".a.pt.1f.partial", ".b.pt.2f.partial", ".b.pt.3f.partial", "b.pt")
    )
    for file in (locked, fresh, old, other):
        file.touch()
    for file in (old, other):
        os.utime(file, (0, 0))
    remove_leftovers(tmp_path, is_locked=lambda file: file in [tmp_path / "a.pt"])
    assert set(tmp_path.iterdir()) == {fresh, other}
