import argparse
import collections
import datetime
import os
import pathlib
import sys
import types

import numpy as np
import pytest
import torch
from torch import nn

from robustbench_nas.data.reading.pickles import read_saved

TENSORS = {
    "view": torch.arange(12.0).view(3, 4).T[1:],
    "half": torch.ones(2, dtype=torch.bfloat16),
    "parameter": torch.nn.Parameter(torch.ones(1)),
    "newer type": torch.ones(2, dtype=torch.uint16),
}


class Calls:
    class Nested:
        def __init__(self):
            self.epoch = 3

    def __init__(self, function, *arguments):
        self.call = function, arguments

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("zipped", [True, False])
def test_tensors_come_through_and_no_code_is_run_or_looked_for(tmp_path, monkeypatch, zipped, protocol):
    marker = str(tmp_path / "ran")
    gone = types.ModuleType("gone")
    gone.History = type("History", (list,), {"__module__": "gone"})
    history = gone.History([1, 2])
    history.append(history)
    content = {
        "args": argparse.Namespace(mean=np.array([[1, 2], [3, 4]], ">f4").T, best=np.float64(0.5)),
        "others": [
            history,
            pathlib.Path("a"),
            datetime.datetime.now(),
            collections.deque([1]),
            range(3),
            {1},
            frozenset([b"\xff"]),
            Calls.Nested(),
        ],
        "states": [np.random.get_state(), np.random.default_rng(0), np.array(["a", None]), torch.nn.ReLU],
        "calls": [Calls(os.mkdir, marker), Calls(exec, f"open({marker!r}, 'w')")],
    }
    # The old format takes only a tensor type that has a storage class.
    expected = {name: value for name, value in TENSORS.items() if zipped or name != "newer type"}
    content["tensors"] = collections.defaultdict(list, expected)
    with monkeypatch.context() as patched:
        patched.setitem(sys.modules, "gone", gone)
        torch.save(content, tmp_path / "f", pickle_protocol=protocol, _use_new_zipfile_serialization=zipped)
    (tmp_path / "gone.py").write_text(f"open({marker!r}, 'w')")
    monkeypatch.syspath_prepend(tmp_path)
    allowed = set(torch.serialization.get_safe_globals())
    read = read_saved(tmp_path / "f")
    assert set(torch.serialization.get_safe_globals()) == allowed
    torch.testing.assert_close(read["tensors"], expected, rtol=0, atol=0)
    assert (read["args"]["mean"].tolist(), read["args"]["best"].item()) == ([[1, 3], [2, 4]], 0.5)
    assert not os.path.lexists(marker)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_whole_module_of_an_older_torch_gives_its_weights(tmp_path, zipped):
    model = nn.Sequential(nn.Linear(2, 3), nn.ReLU(), nn.BatchNorm1d(3), nn.Linear(3, 2))
    for module in model.modules():
        for name in ("_parameters", "_buffers", "_modules"):
            vars(module)[name] = collections.OrderedDict(vars(module)[name])
    torch.save(model, tmp_path / "f", _use_new_zipfile_serialization=zipped)
    torch.testing.assert_close(read_saved(tmp_path / "f"), dict(model.state_dict()), rtol=0, atol=0)


def test_a_class_that_the_caller_allows_is_read_like_any_other(tmp_path):
    torch.save({"args": argparse.Namespace(mean=[0.5]), "path": pathlib.Path("a")}, tmp_path / "f")
    with torch.serialization.safe_globals([argparse.Namespace]):
        assert read_saved(tmp_path / "f")["args"] == {"mean": [0.5]}
        assert argparse.Namespace in torch.serialization.get_safe_globals()
