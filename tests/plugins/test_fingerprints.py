import subprocess
import sys
import threading

import pytest
import torch

from robustbench_nas.plugins.fingerprints import State, fingerprint

SOURCE = """
import dataclasses, functools, numpy, torch
from torch.nn.functional import relu as activation
WEIGHT, TABLE, NAMES = 1.0, numpy.zeros(3), {"a", "b", "c"}
def helper(x, shift=0): return [item + shift for item in x]
@dataclasses.dataclass
class Settings:
    steps: int = 3
class Base(torch.nn.Module):
    @property
    def scale(self): return 2
class Loss(Base):
    def __init__(self):
        super().__init__()
        self.settings, self.bias = Settings(), torch.nn.Parameter(torch.zeros(2))
    @torch.no_grad()
    def forward(self, x): return WEIGHT * activation(helper(x)) * self.scale + TABLE + len(NAMES)
target = functools.partial(Loss(), 5)
"""


def target(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return names["target"]


def of(source):
    return fingerprint(target(source))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1.0", "1.5"),
        ("numpy.zeros(3)", "numpy.zeros(4)"),
        ("torch.zeros(2)", "torch.zeros(3)"),
        ("shift=0", "shift=1"),
        ("item + shift", "item - shift"),
        ("int = 3", "int = 4"),
        ("return 2", "return 3"),
        ("import relu", "import silu"),
        ("Loss(), 5", "Loss(), 6"),
        ('"c"', '"d"'),
    ],
)
def test_whatever_an_object_depends_on_changes_its_fingerprint(old, new):
    assert None is not of(SOURCE.replace(old, new)) != of(SOURCE) is not None


def test_comments_and_unused_names_change_nothing():
    assert of("# A comment.\nUNUSED = open\n" + SOURCE) == of(SOURCE)


def test_the_state_has_the_floats_by_their_names():
    floats = State(target(SOURCE.replace("zeros", "ones"))).floats
    assert [float(floats[name][0].sum()) for name in ("TABLE", "bias")] == [3, 2]
    assert floats["WEIGHT"] == [1.0]


def test_the_state_knows_the_files_that_its_code_names(tmp_path):
    (tmp_path / "data").touch()
    assert State(target(f"def target(): return open({str(tmp_path / 'data')!r})")).files == {
        tmp_path / "data"
    }


def test_the_state_leaves_out_what_tells_machines_apart():
    def digests(*values):
        return {name: part.hexdigest() for name, part in State(values).hashes.items()}

    ours = digests("cuda:0", torch.device("cuda"), "/here/net.pth", threading.Lock())
    assert ours == digests("cpu", torch.device("cpu"), "/there/net.pth", threading.Lock())
    assert ours != digests("cpu", torch.device("cpu"), "/there/other.pth", threading.Lock())


@pytest.mark.slow
def test_another_process_gives_the_same_fingerprint():
    script = SOURCE + "from robustbench_nas.plugins.fingerprints import *; print(fingerprint(target))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == of(SOURCE)
