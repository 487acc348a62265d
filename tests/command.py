"""Running the rbnas command, and a grid small enough to run in a test."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace
from unittest.mock import patch

import pytest

from robustbench_nas.cli.main import main

TINY_GRID = """\
dataset = "digits"
eps = 0.1
test_images = 40
strategies = ["abandit:repeats=1"]
defenses = ["fgsm-rs"]
attacks = ["fgsm"]
ranking_attack = "pgd:steps=2"
network.channels = 4

[search]
space = "edges"
ops = ["skip", "dil3"]
cells = 1
nodes = 2
reductions = []
channels = 4
batch_size = 32
epoch_images = 64
held_out = 32

[train]
epochs = 1
batch_size = 32
epoch_images = 64
held_out = 32
check_steps = 1
"""


def rbnas(*arguments):
    """In this process, because importing torch takes seconds."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch.object(sys, "argv", ["rbnas", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as ending,
    ):
        main()
    return SimpleNamespace(code=ending.value.code or 0, out=out.getvalue(), err=err.getvalue())
