import os
import shutil
import signal
import subprocess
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


@pytest.fixture
def spawn(pytestconfig):
    """Start a command as a terminal would. None outlives the test."""
    commands = []

    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # What a shell starts in the background ignores it.

    def spawn(*arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        commands.append(
            subprocess.Popen(
                arguments, cwd=pytestconfig.rootpath, start_new_session=True, preexec_fn=hear_ctrl_c, **pipes
            )
        )
        return commands[-1]

    yield spawn
    for command in commands:
        with command:
            command.kill()
