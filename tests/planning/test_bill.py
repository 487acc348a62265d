import numpy as np
import pytest
import torch
from rich.console import Console

from robustbench_nas.api import runs
from robustbench_nas.execution.options import Execution
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.planning.cost.bill import bill_of
from robustbench_nas.planning.cost.rates import GPUS
from robustbench_nas.planning.cost.yardstick import Yardstick
from robustbench_nas.planning.plan import make_plan
from tests.command import TINY_GRID, rbnas

LINEAR = (
    "from torch import nn\ndef net(): return nn.Sequential(nn.Flatten(), nn.Linear(64, 500), nn.Tanh(), "
    "nn.Linear(500, 10))"
)


def training_line(folder, keys, gpu):
    (folder / "grid.toml").write_text(keys)
    plan = make_plan(load_grid(str(folder / "grid.toml")), (), None)
    plan = plan.leading_to(plan.stages[0].key)
    return bill_of(plan, list(plan.specs), GPUS[gpu], Yardstick(torch.device("cpu")))[0]


def test_arithmetic_and_memory_are_those_that_a_hand_count_gives(tmp_path):
    (tmp_path / "mine.py").write_text(LINEAR)
    keys = 'dataset = "digits"\neps = 0.1\nmodels = ["mine.py:net"]\n'
    keys += "train = {epochs = 2, epoch_images = 1000, held_out = 0, batch_size = 1000}\n"
    pgd, trades = (
        training_line(tmp_path, f'{keys}defenses = ["{name}:steps=7"]', "a100") for name in ("pgd", "trades")
    )
    forward = 2 * (64 * 500 + 500 * 10)
    assert 1 < pgd.operations / (2000 * forward * (7 * 2 + 3)) < 1.1  # The last check comes on top.
    assert trades.memory.size - pgd.memory.size == pytest.approx(1.15 * 1000 * 4 * (64 + 500))
    assert 0 < pgd.seconds[0] < pgd.seconds[1]


def test_wang2023_plans_a_step_within_24_gb(tmp_path):
    np.savez(
        tmp_path / "data.npz",
        **{
            f"{part}_{split}": make
            for split in ("train", "test")
            for part, make in (("x", np.random.rand(520, 3, 32, 32)), ("y", np.arange(520) % 10))
        },
    )
    keys = 'recipe = "wang2023"\ndataset = "data.npz"\ntrain.held_out = 2\n'
    small, large = (training_line(tmp_path, keys, gpu).memory for gpu in ("rtx4090", "h100"))
    assert small.size < 24e9 < 28e9 < large.size
    assert (small.parts, large.parts) == (2, 1)
    assert training_line(tmp_path, f"{keys}processes = 4", "h100").memory.parts == 4


def test_a_dry_run_has_every_profile_and_labels_an_absent_gpus_times(tmp_path):
    (tmp_path / "grid.toml").write_text(
        f'default_profile = "a"\n{TINY_GRID}[profiles.a]\n[profiles.b]\n[profiles.c]\ndataset = "gone"'
    )
    words = ["bench", "--grid", tmp_path / "grid.toml", "--out", tmp_path / "run", "--estimate-for"]
    shown = rbnas(*words, "H100").out
    assert all(
        text in shown
        for text in ("Profile a", "Profile b", "profile c cannot be planned", "Unmeasured", " to 0:00:")
    )
    assert len(shown.splitlines()) <= 24 and not (tmp_path / "run").exists()
    assert "Profile a" not in rbnas(*words, "h100", "--profile", "b").out
    assert "Did you mean 'rtx4090'" in rbnas(*words, "4090").err


@pytest.mark.parametrize(
    ("cores", "workers", "seconds"), [(1, 1, 600), (2, 1, 300), (8, 1, 150), (8, 8, 150)]
)
def test_the_estimate_counts_the_processes_that_have_a_core(tmp_path, monkeypatch, cores, workers, seconds):
    monkeypatch.setattr("robustbench_nas.execution.options._cpu_slots", lambda _: cores)
    monkeypatch.setattr(Yardstick, "estimate", lambda *given: dict.fromkeys(given[-1], 600))
    keys = {"models": "lenet", "dataset": "digits", "eps": 0.1, "processes": 4}
    run = runs.plan_alone("train", keys, {}, 0, tmp_path, Execution("cpu", None, workers))
    assert run.estimate(Console(quiet=True)) == seconds
