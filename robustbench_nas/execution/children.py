"""Starting a module of rbnas as another process."""

import os
import subprocess
import sys
from pathlib import Path
from typing import Any


def import_path() -> str:
    """A PYTHONPATH with which a worker finds the modules that this process finds."""
    return os.pathsep.join(str(Path(folder).absolute()) for folder in sys.path)


def start_module(module: str, *arguments: str, **options: Any) -> subprocess.Popen[bytes]:
    """Its standard input is a pipe, which closes however this process ends."""
    command, env = (
        [sys.executable, "-P", "-m", module, *arguments],
        {**os.environ, "PYTHONPATH": import_path()},
    )
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=env, **options)
