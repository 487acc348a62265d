import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real datasets and published checkpoints."""
    folder = os.environ.get("RBNAS_DATA_DIR")
    if not folder:
        pytest.skip("set RBNAS_DATA_DIR to run tests on real data")
    return Path(folder).resolve()
