import pytest

from robustbench_nas.core.errors import InputError
from robustbench_nas.store.run_folder import RunFolder
from tests.execution.fakes import key, manifest, record


@pytest.fixture
def stage(tmp_path):
    stage = RunFolder(tmp_path).stage(key("a"))
    stage.write_record(record(key("a"), **{stage.model_file.name: 3}))
    stage.model_file.write_bytes(b"abc")
    return stage


def test_a_record_cut_at_any_byte_is_no_result(stage):
    whole = stage.record_file.read_bytes()
    assert stage.record() == record(key("a"), **{stage.model_file.name: 3})
    for length in range(len(whole)):
        stage.record_file.write_bytes(whole[:length])
        assert stage.record() is None


@pytest.mark.parametrize("junk", [b"\0" * 99, b"\xff\xfe\xfd", b"[]", b'{"format": 1}', b'{"format": "x"}'])
def test_junk_is_neither_a_result_nor_a_failure(stage, junk):
    stage.record_file.write_bytes(junk)
    stage.failure_file.write_bytes(junk)
    assert (stage.record(), stage.failure()) == (None, None)


def test_a_record_needs_its_files_whole(stage):
    stage.model_file.write_bytes(b"ab")
    assert stage.record() is None
    stage.model_file.unlink()
    assert stage.record() is None


def test_a_newer_record_is_an_error(stage):
    stage.record_file.write_text('{"format": 99, "novelty": true}')
    with pytest.raises(InputError, match=r"result\.json has format 99"):
        stage.record()


def test_a_newer_manifest_is_neither_read_nor_overwritten(tmp_path):
    run = RunFolder(tmp_path)
    run.manifest_file.write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade rbnas"):
        run.manifest()
    with pytest.raises(InputError, match="Upgrade rbnas"):
        run.write_manifest(manifest())
    assert run.manifest_file.read_text() == '{"format": 99}'


def test_a_damaged_manifest_is_named_and_can_be_rewritten(tmp_path):
    run = RunFolder(tmp_path)
    run.manifest_file.write_text(manifest().model_dump_json()[:30])
    with pytest.raises(InputError, match=r"run\.json is damaged"):
        run.manifest()
    run.write_manifest(manifest())
    assert run.manifest() == manifest()


@pytest.mark.parametrize("name", [".", "missing", "a file"])
def test_other_paths_are_not_run_folders(tmp_path, name):
    (tmp_path / "a file").touch()
    with pytest.raises(InputError, match="not a run folder"):
        RunFolder(tmp_path / name).manifest()
