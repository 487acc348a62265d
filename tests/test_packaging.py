"""The wheel works away from the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.command import TINY_GRID

ROOT = Path(__file__).parents[1]


@pytest.mark.slow
def test_the_wheel_has_every_module_adds_one_import_name_and_runs_a_grid(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(
        ROOT, source, ignore=shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    )
    build = ["-m", "pip", "wheel", "--quiet", "--no-deps", "--no-index", "--no-build-isolation", source]
    subprocess.run([sys.executable, *build], cwd=tmp_path, check=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        names = set(wheel.namelist())
    assert {name.split("/")[0] for name in names if ".dist-info/" not in name} == {"robustbench_nas"}
    assert {path.relative_to(source).as_posix() for path in source.glob("robustbench_nas/**/*.*")} <= names

    def python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert str(site) in python("-c", "from robustbench_nas.core.shipped import *; print(built_in_grids())")
    (tmp_path / "tiny.toml").write_text(TINY_GRID)
    assert "Leaderboard" in python("-m", "robustbench_nas", "bench", "--grid", "tiny.toml", "--workers", "1")
