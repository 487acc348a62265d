import os
import shutil
from pathlib import Path

import pytest

from robustbench_nas.store.run_folder import RunFolder


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "a run")


@pytest.fixture
def local_slurm():
    """These tests cancel jobs, so they use the throwaway cluster and never a real one."""
    settings = os.environ.get("SLURM_CONF")
    if not (shutil.which("sbatch") and settings and "ClusterName=rbnas\n" in Path(settings).read_text()):
        pytest.skip("run through .ci/local-slurm")
