"""No test here reads a real clock. A network that is timed moves a made-up one."""

import math
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import robustbench_nas as rb
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.models.cost import count_multiply_adds
from robustbench_nas.planning.cost import yardstick
from robustbench_nas.planning.cost.counting import Counting
from robustbench_nas.planning.cost.yardstick import Yardstick
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.stages.specs import Planned
from tests.command import rbnas

CPU = torch.device("cpu")
CLOCK = SimpleNamespace(now=0.0, calls=[], builds=0)
A_CALL, AN_IMAGE = 1e-3, 1e-4


class Ticking(nn.Sequential):
    def forward(self, x):
        if not x.is_meta:
            CLOCK.calls.append(len(x))
            CLOCK.now += (A_CALL + AN_IMAGE * len(x)) * (1 if torch.is_grad_enabled() else 0.4)
        return super().forward(x)


def ticking():
    CLOCK.builds += 1
    return Ticking(nn.Conv2d(1, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Linear(288, 10))


@pytest.fixture(autouse=True)
def made_up_clock(tmp_path, monkeypatch):
    vars(CLOCK).update(now=0.0, calls=[], builds=0)
    monkeypatch.setattr(yardstick, "time", SimpleNamespace(process_time=lambda: CLOCK.now))
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(f"import sys\ndef net(): return sys.modules[{__name__!r}].ticking()")


def planned(keys, models=("mine.py:net",)):
    Path("grid.toml").write_text(f'dataset = "digits"\neps = 0.1\nmodels = {list(models)}\n{keys}\n')
    specs = make_plan(load_grid("grid.toml"), (), None).specs
    return specs, [spec for spec in specs.values() if spec.kind == "train"]


@pytest.mark.parametrize("batch_size", [4, 100, 1000])
def test_one_more_image_costs_what_the_real_step_does_at_its_batch_size(batch_size):
    _, (spec,) = planned(f'defenses = ["pgd:steps=4"]\ntrain = {{batch_size = {batch_size}, epochs = 1}}')
    assert Yardstick(CPU).seconds_an_image(spec) == pytest.approx(5 * (A_CALL / batch_size + AN_IMAGE))


@pytest.mark.parametrize("defense", ["standard", "pgd:steps=2", "trades:steps=2"])
def test_a_trainings_estimate_includes_its_checks(defense):
    keys = {"epochs": 4, "batch_size": 64, "keep": "auto", "recover": True}
    written = "".join(
        f"train.{key} = {str(value).lower() if value is True else repr(value)}\n"
        for key, value in keys.items()
    )
    _, (spec,) = planned(f'defenses = ["{defense}"]\n{written}')
    estimate, started = Yardstick(CPU).seconds(spec), CLOCK.now
    changes = {f"train.{key}": value for key, value in keys.items()}
    rb.train("mine.py:net", dataset="digits", eps=0.1, defense=defense, set=changes, progress=False)
    # The last check's cascade makes many small calls, which the count takes for full ones.
    assert 0.6 < estimate / (CLOCK.now - started) < 1.1


def test_other_lengths_and_weights_of_the_same_training_are_not_timed_again():
    rows = "[tables.main]\n" + "".join(
        f'rows.{name} = {{label = "{name}", defenses = ["trades:beta={beta}"], train.epochs = {epochs}}}\n'
        for name, beta, epochs in (("a", 1, 50), ("b", 6, 50), ("c", 1, 100))
    )
    _, (first, weighted, longer) = planned(rows)
    measure = Yardstick(CPU)
    seconds, calls = measure.seconds(first), len(CLOCK.calls)
    assert measure.seconds(weighted) == seconds
    assert 1.8 * seconds < measure.seconds(longer) < 2 * seconds
    assert len(CLOCK.calls) == calls


def test_weight_perturbation_costs_one_more_pass_from_when_it_begins():
    keys = {"plain": "", "awp": ", train.awp = 0.005", "late": ", train.awp = 0.005, train.awp_from = 0.5"}
    rows = "".join(f'rows.{name} = {{label = "{name}"{more}}}\n' for name, more in keys.items())
    _, specs = planned(f'defenses = ["pgd:steps=3"]\n[tables.main]\n{rows}')
    plain, awp, late = map(Yardstick(CPU).seconds_an_image, specs)
    assert (awp / plain, late / plain) == pytest.approx((2, 4.5 / 4))


def test_a_network_too_large_to_build_is_counted_instead():
    _, specs = planned("", ["lenet:width=400", "lenet:width=4000"])
    large, huge = map(Yardstick(CPU).seconds, specs)
    assert large > 3600
    assert huge / large == pytest.approx(100, rel=0.02)


def test_what_is_timed_corrects_what_is_only_counted(monkeypatch):
    specs, (_, huge) = planned("", ["mine.py:net", "lenet:width=400"])
    before = Yardstick(CPU).estimate(specs, specs)[huge.key]
    monkeypatch.setitem(globals(), "A_CALL", 3 * A_CALL)
    monkeypatch.setitem(globals(), "AN_IMAGE", 3 * AN_IMAGE)
    assert Yardstick(CPU).estimate(specs, specs)[huge.key] == pytest.approx(3 * before)


@pytest.mark.parametrize("name", ["abanditnas-6:channels=4", "resnet18:width=0.125", "fastnet:width=0.25"])
def test_the_count_of_operations_is_torchs_own(name):
    specs, (spec,) = planned("", [name])
    *_, passes = spec.cost(Planned(specs, None))
    forward = 2 * count_multiply_adds(rb.create_model(name, dataset="digits"), (1, 8, 8))
    assert Counting()(passes).operations == pytest.approx(2 * forward, rel=0.01)


def test_a_broken_defense_leaves_only_its_own_stage_without_an_estimate():
    Path("broken.py").write_text("def defense(model, x, y, threat, generator): raise SystemExit")
    _, specs = planned('defenses = ["broken.py:defense", "fgsm-rs"]')
    broken, sound = map(Yardstick(CPU).seconds, specs)
    assert math.isnan(broken) and sound > 0


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_given_model_is_timed_on_no_more_images_than_the_batch_size(batch_size):
    torch.save(ticking().state_dict(), "mine.pt")
    specs, _ = planned(f'weights = "mine.pt"\ntest_batch_size = {batch_size}')
    CLOCK.calls.clear()
    assert max(Yardstick(CPU).estimate(specs, specs).values()) > 0
    assert max(CLOCK.calls) == batch_size


def test_a_lone_training_builds_its_network_to_plan_to_replay_twice_to_estimate_to_train_and_to_restore():
    words = ["--dataset=digits", "--eps=0.1", "--defense=fgsm-rs", "--set=train.epochs=1"]
    assert rbnas("train", "mine.py:net", *words).code == 0
    assert CLOCK.builds == 6
