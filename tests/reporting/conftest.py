import pytest

from tests.reporting.runs import FakeRun


@pytest.fixture
def run(tmp_path):
    return FakeRun(tmp_path / "run")
