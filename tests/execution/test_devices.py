"""Bad GPUs, stages that need several, and evaluations that are spread over workers."""

import io
import json
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from rich.console import Console
from torch import nn

import robustbench_nas as rb
from robustbench_nas.api.timing import timed_apart
from robustbench_nas.core.errors import DeviceError
from robustbench_nas.execution import display, scheduler
from robustbench_nas.execution.backends.devices import Devices
from robustbench_nas.execution.messages import Report
from robustbench_nas.execution.options import Execution
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.runtime.devices import hardware_name
from robustbench_nas.store.cleaning import unused_stages
from robustbench_nas.store.run_folder import RunFolder
from tests.attacks.linear import linear_problem
from tests.command import rbnas
from tests.device.simulated import simulated
from tests.execution import fakes

BUSY = RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable")


def execute(run, stages, processes=None, **options):
    console, costs = (
        Console(file=io.StringIO()),
        {stage.key: 100 - index for index, stage in enumerate(stages)},
    )
    summary = scheduler.run_stages(
        run,
        stages,
        Execution(**options),
        costs=costs,
        console=console,
        processes=processes,
        compute=fakes.COMPUTE,
    )
    return summary, console.file.getvalue()


@pytest.mark.parametrize("fault", ["full at the start", "too old", "busy later", "full later"])
def test_a_bad_gpu_is_retired_and_its_stage_goes_to_a_sound_one(run, monkeypatch, fault):
    used, free = [], [0 if fault == "full at the start" else 80e9, 80e9]

    def act(*_):
        used.append(torch.cuda.current_device())
        if used[-1] == 0:
            free[0] = 0
            raise BUSY if fault == "busy later" else torch.OutOfMemoryError("CUDA out of memory.")

    def convolve(x, kernel):
        if x.device.index == 0:
            raise RuntimeError("CUDA error: no kernel image is available for execution on the device")
        return nn.functional.conv2d(x, kernel)

    monkeypatch.setitem(fakes.ACTS, "act", act)
    with simulated(gpus=2), monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "mem_get_info", lambda device: (free[device.index], 80e9))
        if fault == "too old":
            patches.setattr(torch, "conv2d", convolve)
        summary, said = execute(
            run, fakes.plan(run, a={"do": "act"}, b={"do": "act"}), device="cuda", workers=1
        )
    assert (summary.computed, summary.failed) == (2, {})
    assert used == [0] * ("later" in fault) + [1, 1]
    assert "cuda:0 is left out" in said


def test_a_stage_that_is_too_large_for_a_sound_gpu_fails_and_the_last_bad_gpu_stops_the_run(run, monkeypatch):
    monkeypatch.setitem(fakes.ACTS, "huge", fakes.raising(torch.OutOfMemoryError("CUDA out of memory.")))
    monkeypatch.setitem(fakes.ACTS, "busy", fakes.raising(BUSY))
    stages = fakes.plan(run, huge={"do": "huge"}, busy={"do": "busy"})
    with simulated(), pytest.raises(DeviceError, match=r"busy or unavailable.*No device is left"):
        execute(run, stages, device="cuda", workers=1)
    assert [bool(run.stage(stage.key).failure()) for stage in stages] == [True, False]


def test_a_training_gets_gpus_that_no_other_stage_is_using(run, monkeypatch):
    class Workers:
        """The stage that has run longest ends whenever the scheduler has nothing else to hear."""

        def __init__(self, assignment, devices):
            self.size, self.devices, self.ready, self.running = 4, devices, [], {}

        def launch(self, slot):
            self.ready.append(slot)

        def send(self, slot, key, processes, lent):
            self.running[slot] = [
                self.devices.of_slots[slot],
                *self.devices.for_helpers(slot, processes, lent),
            ]
            in_use = [device for devices in self.running.values() for device in devices]
            assert len(set(in_use)) == len(in_use) and len(self.running[slot]) == processes
            order.append((key, len(in_use)))

        def listen(self, deliver):
            if self.ready:
                return deliver(self.ready.pop(), Report(event="ready"))
            del self.running[slot := next(iter(self.running))]
            return deliver(slot, Report(event="computed"))

        def stop(self):
            pass

    order, stages = [], fakes.plan(run, **{name: {} for name in "abcdef"})
    monkeypatch.setattr(scheduler, "ProcessWorkers", Workers)
    with simulated(gpus=4):
        execute(run, stages, {fakes.key("b"): 4, fakes.key("c"): 2, fakes.key("d"): 2}, device="cuda")
    assert [key for key, _ in order] == [stage.key for stage in stages]
    assert [in_use for _, in_use in order][:4] == [1, 4, 2, 4]


def test_helpers_take_spare_gpus_but_never_a_retired_one():
    devices = Devices(["cuda:0"], ["cuda:0", "cuda:1", "cuda:2"])
    assert devices.for_helpers(0, 8, []) == ["cuda:1", "cuda:2"]
    assert devices.replace(0)
    assert (devices.of_slots, devices.for_helpers(0, 8, [])) == (["cuda:1"], ["cuda:2"])


def test_a_scheduler_with_workers_leaves_the_gpus_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("robustbench_nas.api.runs.run_stages", lambda *_, **__: scheduler.Summary())
    monkeypatch.setattr(
        "robustbench_nas.api.runs.timed_apart", lambda _, keys, *__: (dict.fromkeys(keys, 1), "a GPU")
    )
    grid = {"dataset": "digits", "eps": 0.1, "models": ["lenet:width=0.1"]}
    with simulated(gpus=2) as device:
        rb.bench(grid, out=tmp_path, progress=False)
        assert not device.used
        rb.bench(grid, out=tmp_path, workers=1, progress=False)
        assert device.used


@pytest.mark.slow
def test_another_process_times_a_plan_on_the_first_device_that_works(tmp_path):
    (tmp_path / "grid.toml").write_text('dataset = "digits"\neps = 0.1\nmodels = ["lenet:width=0.1"]')
    plan = make_plan(load_grid(str(tmp_path / "grid.toml")), (), None)
    seconds, hardware = timed_apart(plan, list(plan.specs), ["cuda:99", "cpu"], None)
    assert seconds.keys() == plan.specs.keys() and min(seconds.values()) > 0
    assert hardware == hardware_name(torch.device("cpu"))


@pytest.mark.parametrize(
    "message",
    [
        "GET was unable to find an engine to execute this computation",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    ],
)
def test_an_evaluation_halves_its_batch_when_a_library_runs_out_of_memory(message):
    def refuse(_, inputs):
        if len(inputs[0]) > 10:
            raise RuntimeError(message)

    model, images, labels = linear_problem(3, count=40)
    expected = rb.evaluate(model, images, labels, eps=0.05, attacks="fgsm").robust
    model.register_forward_pre_hook(refuse)
    assert torch.equal(rb.evaluate(model, images, labels, eps=0.05, attacks="fgsm").robust, expected)


def test_on_a_gpu_the_first_batch_suits_the_free_memory(monkeypatch):
    model = nn.Sequential(nn.Conv2d(1, 64, 3, padding=1), nn.Tanh(), nn.Flatten(), nn.Linear(4096, 3))
    images, sizes = torch.rand(200, 1, 8, 8), []
    model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
    with simulated(), monkeypatch.context() as patches:
        patches.setattr(torch.cuda, "mem_get_info", lambda _: (2e6, 80e9))
        rb.evaluate(model, images, torch.arange(200) % 3, eps=0.01, attacks="fgsm", device="cuda")
    # Each image keeps 4,096 activations and its 64 pixels, and they get 0.4 of the memory.
    assert max(sizes) == pytest.approx(0.4 * 2e6 / (4 * 4160), abs=2)


@pytest.mark.slow
def test_a_large_evaluation_is_spread_over_the_workers_and_gives_the_same_images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("robustbench_nas.planning.cost.shards.SHORTEST_SECONDS", 0)
    model, images, labels = linear_problem(3, count=2500)
    np.savez("test.npz", x=images.numpy(), y=labels.numpy())
    torch.jit.trace(model, images).save("model.ts")
    Path("net.py").write_text("import torch\ndef build(): return torch.jit.load('model.ts')")
    words = [
        "evaluate",
        "net.py:build",
        "--dataset",
        "test.npz",
        "--eps",
        "0.02",
        "--attack",
        "square:queries=30",
        "--json",
    ]
    alone, spread = (
        json.loads(rbnas(*words, "--workers", count, "--out", f"run{count}").out) for count in (1, 2)
    )
    assert spread["robust"] == alone["robust"] and 0 < alone["robust_accuracy"] < alone["clean_accuracy"]
    logs = [file.read_text() for file in tmp_path.glob("run2/stages/share-*/log.txt")]
    assert len(logs) == 3 and not list(tmp_path.glob("run1/stages/share-*"))
    (whole,) = (
        RunFolder(Path("run2")).stage(file.parent.name) for file in tmp_path.glob("run2/stages/*/trials.json")
    )
    assert whole.record().seconds > sum(
        RunFolder(Path("run2")).stage(key).record().seconds for key in whole.trial_keys()
    )
    assert not unused_stages(RunFolder(Path("run2")))


def test_in_a_log_a_long_attack_says_how_long_it_still_needs(monkeypatch):
    now, console = 0, Console(file=io.StringIO())
    monkeypatch.setattr(display, "time", SimpleNamespace(monotonic=lambda: now))
    with display.progress_bars(console) as progress:
        for now in (30, 100, 110, 200):
            progress("pgd", now / 400)
    assert console.file.getvalue().splitlines() == [
        "Running pgd",
        "Running pgd: 25%, about 0:05:00 left",
        "Running pgd: 50%, about 0:03:20 left",
    ]
