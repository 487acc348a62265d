import os

import pytest
import torch

from robustbench_nas.core.errors import InputError
from robustbench_nas.runtime import devices
from robustbench_nas.runtime.devices import autotuned, pick_device


@pytest.fixture
def machine(monkeypatch):
    def having(gpus, mps, card=False, **environment):
        devices._warn_once.cache_clear()
        monkeypatch.setattr(devices, "_has_nvidia_gpu", lambda: card)
        monkeypatch.setattr(os, "environ", environment)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpus > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: mps)

    return having


@pytest.mark.parametrize(
    ("gpus", "mps", "expected"), [(2, True, "cuda"), (0, True, "cpu"), (0, False, "cpu")]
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


@pytest.mark.parametrize(
    ("having", "said"),
    [
        ({}, None),
        ({"mps": True}, "--device mps"),
        ({"card": True}, "seems to have a GPU, but torch"),
        ({"CUDA_VISIBLE_DEVICES": "1"}, "seems to have a GPU, but torch"),
        ({"card": True, "CUDA_VISIBLE_DEVICES": ""}, None),
    ],
)
def test_auto_says_once_when_it_passes_over_a_gpu(machine, caplog, having, said):
    machine(**{"gpus": 0, "mps": False, **having})
    assert pick_device("auto") == pick_device(None) == torch.device("cpu")
    assert [said in message for message in caplog.messages] == ([True] if said else [])


def test_a_slurm_job_with_a_gpu_uses_the_cpu_only_if_told_to(machine):
    machine(0, False, SLURM_GPUS_ON_NODE="1")
    with pytest.raises(InputError, match="--device cpu"):
        pick_device("auto")
    assert pick_device("cpu") == torch.device("cpu")


@pytest.mark.parametrize(
    ("kind", "deterministic", "on"), [("cuda", False, True), ("cuda", True, False), ("cpu", False, False)]
)
def test_the_autotuner_is_for_cuda_and_yields_to_determinism(monkeypatch, kind, deterministic, on):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", deterministic)
    with autotuned(torch.device(kind)):
        assert torch.backends.cudnn.benchmark == on
    assert not torch.backends.cudnn.benchmark


@pytest.mark.parametrize(
    ("flags", "name"), [("fpu avx2", "AMD EPYC"), ("fpu hypervisor avx2", "AMD EPYC (family 23, model 1)")]
)
def test_a_virtual_machine_is_named_with_its_generation(flags, name, tmp_path, monkeypatch):
    cpuinfo = tmp_path / "cpuinfo"
    core = f"cpu family\t: 23\nmodel\t\t: 1\nmodel name\t: AMD EPYC\nflags\t\t: {flags}\nvmx flags\t: ept\n\n"
    cpuinfo.write_text(core * 2, encoding="utf-8")
    monkeypatch.setattr(devices, "_CPUINFO", cpuinfo)
    assert devices.hardware_name(torch.device("cpu")) == name
