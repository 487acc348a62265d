import subprocess
import sys

import pytest

from robustbench_nas.plugins.fingerprints import fingerprint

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


def of(source):
    names = {"__name__": "__main__"}
    exec(source, names)
    return fingerprint(names["target"])


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("1.0", "1.5"),
        ("numpy.zeros", "numpy.ones"),
        ("torch.zeros", "torch.ones"),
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


def test_a_file_that_a_function_names_is_a_part_of_it(tmp_path):
    found = set()
    for content in "ab":
        (tmp_path / "data").write_text(content)
        found.add(of(f"def target(): return open({str(tmp_path / 'data')!r}).read()"))
    assert len(found) == 2


@pytest.mark.slow
def test_another_process_gives_the_same_fingerprint():
    script = SOURCE + "from robustbench_nas.plugins.fingerprints import *; print(fingerprint(target))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == of(SOURCE)
