"""The speed benchmarks run and their checks can fail. Nothing here depends on how long they take."""

import pytest
import torch

from robustbench_nas.ops import convs

pytest.importorskip("torchattacks")

from benchmarks.speed.__main__ import COMPILED, CUDA_SWITCHES, main, whole_search
from benchmarks.speed.timing import Side, Times, race
from benchmarks.speed.training_races import pgd_training, search_trial
from benchmarks.speed.workloads import Workload

CPU = torch.device("cpu")
SMALL = ["--device", "cpu", "--width", "0.125", "--batch-size", "4", "--rounds", "1", "--cheap-order"]


def test_sides_take_turns_in_alternating_order():
    calls = []
    times = race([Side(name, lambda name=name: calls.append(name)) for name in "ab"], 3, CPU)
    assert "".join(calls) == "abbaab"
    assert [len(record.wall) for record in times] == [3, 3]


def test_the_whole_search_is_141_trials_of_55000_images():
    line = whole_search([Side("rbnas", print)], [Times([1.0, 6.0, 9.0], [])], images=5500)
    assert line.endswith("extrapolated from these trials: rbnas 141.0")


@pytest.mark.slow
def test_every_benchmark_agrees_with_its_baseline(capsys):
    assert main(SMALL) == 0
    assert capsys.readouterr().out.count("within") == 7


@pytest.mark.slow
@pytest.mark.parametrize("name", ["search", "train", "attack"])
def test_a_shortcut_that_changes_the_result_fails_the_run(monkeypatch, capsys, name):
    monkeypatch.setattr(convs, "subsampled", lambda x, stride: x.flip(2)[:, :, ::stride, ::stride])
    assert main([*SMALL, "--only", name]) == 1
    assert "FAILS" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("benchmark", [search_trial, pgd_training])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_each_switch_agrees_with_the_plain_path(benchmark, device):
    switches = CUDA_SWITCHES | COMPILED if device == "cuda" else {"bf16": CUDA_SWITCHES["bf16"]}
    torch.manual_seed(0)
    sides = benchmark(Workload(torch.device(device), 8, 1, width=0.25, cheap_order=True, switches=switches))
    assert "bf16" in [side.name for side in sides]
    assert not {side.name: side.difference for side in sides if not side.agrees}
