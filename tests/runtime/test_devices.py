import pytest
import torch

from robustbench_nas.core.errors import InputError
from robustbench_nas.runtime.devices import pick_device


@pytest.fixture
def machine(monkeypatch):
    def having(gpus, mps):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return having


@pytest.mark.parametrize(
    ("gpus", "mps", "expected"), [(2, True, "cuda"), (0, True, "mps"), (0, False, "cpu")]
)
def test_auto_takes_the_best_there_is(machine, gpus, mps, expected):
    machine(gpus, mps)
    assert pick_device(None) == pick_device("auto") == torch.device(expected)


def test_a_named_device_must_exist(machine):
    machine(2, False)
    assert pick_device("CUDA:1") == torch.device("cuda:1")
    for name, message in [("cuda:2", "no device"), ("mps", "cuda or cpu"), ("gpu", "Unknown device")]:
        with pytest.raises(InputError, match=message):
            pick_device(name)
