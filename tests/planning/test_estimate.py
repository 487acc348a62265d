"""Estimates are compared within one plan, where all share one timing of the network."""

import pytest
import torch
from robustbench_nas.planning.cost.estimate import estimate_seconds
from torch import nn

from robustbench_nas.data.built_in.downloads import MNIST
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.planning.cost import speed
from robustbench_nas.planning.plan import make_plan


def training_seconds(folder, keys):
    grid = folder / "grid.toml"
    grid.write_text(f'dataset = "digits"\neps = 0.1\nmodels = ["lenet:width=0.25"]\n{keys}\n')
    plan = make_plan(load_grid(str(grid)), (), None)
    trainings = [key for key, spec in plan.specs.items() if spec.kind == "train"]
    return estimate_seconds(plan, trainings, torch.device("cpu"), None).values()


def test_a_defenses_steps_change_the_estimate_and_its_weights_do_not(tmp_path):
    defenses = ["trades:steps=2,beta=1", "trades:steps=2,beta=6", "trades:steps=8,beta=1"]
    short, weighted, long = training_seconds(tmp_path, f"defenses = {defenses}")
    assert 0 < short == weighted < long


def test_weight_perturbation_about_doubles_the_estimate(tmp_path):
    rows = '[tables.main]\nrows.plain = {}\nrows.awp = { label = "AWP", train.awp = 0.005 }'
    plain, perturbed = training_seconds(tmp_path, rows)
    assert 1.8 * plain < perturbed < 2 * plain


def test_a_network_too_large_to_build_is_counted_instead(tmp_path):
    grid = tmp_path / "grid.toml"
    grid.write_text('dataset = "digits"\neps = 0.1\nmodels = ["lenet:width=400", "lenet:width=4000"]')
    plan = make_plan(load_grid(str(grid)), (), None)
    trainings = [key for key, spec in plan.specs.items() if spec.kind == "train"]
    large, huge = estimate_seconds(plan, trainings, torch.device("cpu"), None).values()
    assert large > 3600
    assert huge / large == pytest.approx(100, rel=0.01)


def test_once_the_time_for_timing_is_up_a_network_takes_after_timed_ones_of_its_size(monkeypatch):
    def measured(outputs):
        def build():
            return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, outputs))

        return meter.measure(build, build, MNIST.info, 2)

    now = 0
    monkeypatch.setattr(speed.time, "monotonic", lambda: now)
    meter = speed.SpeedMeter(torch.device("cpu"))
    timed = measured(10)
    now = 1.5 * speed.TIMING_SECONDS
    assert measured(20) == timed.times(2)
    assert measured(1000).training != pytest.approx(100 * timed.training)
