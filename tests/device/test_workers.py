import io

import pytest
import torch
from rich.console import Console

from robustbench_nas.core.errors import DeviceError
from robustbench_nas.execution.options import Execution
from robustbench_nas.execution.scheduler import run_stages
from robustbench_nas.store.run_folder import RunFolder
from tests.device.simulated import simulated
from tests.execution import fakes


def execute(run, device, **specs):
    stages = fakes.plan(run, **specs)
    costs = {stage.key: -index for index, stage in enumerate(stages)}
    execution, console = Execution(device=device, workers=1), Console(file=io.StringIO())
    return run_stages(run, stages, execution, costs=costs, console=console, compute=fakes.COMPUTE)


def test_plain_cuda_means_the_workers_own_gpu(tmp_path, monkeypatch):
    monkeypatch.setitem(fakes.ACTS, "allocate", lambda *_: torch.zeros(1, device="cuda"))
    with simulated(gpus=2) as device:
        execute(RunFolder(tmp_path), "cuda:1", a={"do": "allocate"})
        assert (device.used, torch.cuda.current_device()) == ({torch.device("cuda:1")}, 0)


def test_an_inline_worker_goes_on_after_an_error_only_if_its_gpu_still_works(tmp_path, monkeypatch):
    sound, poisoned = RunFolder(tmp_path / "sound"), RunFolder(tmp_path / "poisoned")
    with simulated(), monkeypatch.context() as patches:
        assert execute(sound, "cuda", a={"do": "crash"}, b={}).computed == 1
        patches.setattr(torch.cuda, "synchronize", fakes.raising(RuntimeError("illegal memory access")))
        with pytest.raises(DeviceError, match="run the same command"):
            execute(poisoned, "cuda", a={"do": "crash"}, b={})
    assert fakes.names(poisoned) == ["a"]
    assert poisoned.stage(fakes.key("b")).failure() is None
