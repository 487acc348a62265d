import pytest

from robustbench_nas.store.run_folder import RunFolder


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "a run")
