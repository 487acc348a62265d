"""Trainings that fail in known ways must say so. The networks here are built to fail in those ways."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn

from robustbench_nas.core.results import Measures
from robustbench_nas.data.images import TensorImages
from robustbench_nas.defenses import trades
from robustbench_nas.training.validation.diagnosis import for_another_epoch
from robustbench_nas.training.validation.held_out import HeldOutCheck
from robustbench_nas.training.validation.validator import Validator
from tests.training.helpers import codes, stop, trained

LABELS = torch.arange(80) % 2
GREYS = TensorImages((0.25 + 0.5 * LABELS).view(-1, 1, 1, 1).expand(-1, 1, 8, 8), LABELS)
FROZEN = {"images": GREYS, "lr": 1e-12, "epochs": 2, "epoch_images": 4, "held_out": 16, "check_steps": 10}
WARNED = FROZEN | {"on_escape": "warn"}


class Brightness(nn.Module):
    """It tells dark from bright, and is wrong where `fails(shift, training)` for the mean shift over eps."""

    def __init__(self, fails):
        super().__init__()
        self.scale, self.fails = nn.Parameter(torch.ones(())), fails

    def forward(self, x):
        lead = x.flatten(1).mean(1) - 0.5
        lead = torch.where(self.fails((0.25 - lead.abs()) / 0.1, self.training), -lead.detach(), 0) * 2 + lead
        return self.scale * torch.stack([-lead, lead], 1)


def halfway(shift, _):
    return (shift > 0.5) & (shift < 0.6)


def only_in_eval_mode(shift, training):
    return (shift > 0.5) & (not training)


def in_both_modes(shift, _):
    return shift > 0.5


def never(shift, _):
    return shift > 2


def test_a_network_that_beats_only_large_steps_does_not_pass_in_silence(tmp_path):
    _, quick = trained(tmp_path / "a", model=Brightness(halfway), **FROZEN)
    assert (quick.epochs[-1].robust, codes(quick)) == (1, ["training-check-fooled"])
    _, thorough = trained(tmp_path / "b", model=Brightness(halfway), check="thorough", **FROZEN)
    assert [epoch.robust for epoch in thorough.epochs] == [0, 0]


@pytest.mark.parametrize("fails, warned", [(halfway, ["training-check-fooled"]), (never, [])])
def test_the_second_opinion_reads_only_some_of_many_held_out_images(tmp_path, monkeypatch, fails, warned):
    seen, attack = [], HeldOutCheck._withstands_small_steps

    def counted(check, model, x, *rest):
        seen.append(len(x))
        return attack(check, model, x, *rest)

    monkeypatch.setattr(HeldOutCheck, "_withstands_small_steps", counted)
    many = TensorImages(GREYS.pixels.repeat(30, 1, 1, 1), LABELS.repeat(30))
    keys = FROZEN | {"images": many, "held_out": 2000, "batch_size": 200}
    assert codes(trained(tmp_path, model=Brightness(fails), **keys)[1]) == warned
    assert sum(seen) == 16


@pytest.mark.parametrize("fails", [never, in_both_modes])
def test_a_network_that_is_plainly_robust_or_plainly_not_raises_no_alarm(tmp_path, fails):
    assert codes(trained(tmp_path, "trades:steps=1", model=Brightness(fails), **FROZEN)[1]) == []


def test_after_an_escape_the_attack_runs_in_train_mode_even_in_a_resumed_training(tmp_path, monkeypatch):
    modes = []
    monkeypatch.setattr(trades, "attacked_in", lambda mode, _: modes.append(mode) or nullcontext())
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, "trades:steps=1", model=Brightness(only_in_eval_mode), progress=stop, **FROZEN)
    assert set(modes) == {"eval"}
    modes.clear()
    _, result = trained(tmp_path, "trades:steps=1", model=Brightness(only_in_eval_mode), **FROZEN)
    assert set(modes) == {"train"}
    assert codes(result) == ["training-switched-mode"]
    assert result.warnings[0].message.startswith("After epoch 1,")


def test_an_escape_from_an_eval_mode_attack_is_reported_at_once_and_remembered(tmp_path, caplog):
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, "trades:steps=1", model=Brightness(only_in_eval_mode), progress=stop, **WARNED)
    assert "mode=train" in caplog.text
    _, result = trained(tmp_path, "trades:steps=1", model=Brightness(only_in_eval_mode), **WARNED)
    assert codes(result) == ["training-escaped-attack"]
    assert result.warnings[0].message.startswith("After epoch 1,")


def test_the_warning_of_an_escape_is_withdrawn_if_the_network_recovers(tmp_path, caplog):
    model = Brightness(only_in_eval_mode)
    _, result = trained(
        tmp_path, "trades:steps=1", model=model, progress=lambda _: setattr(model, "fails", never), **WARNED
    )
    assert "After epoch 1," in caplog.text
    assert codes(result) == []


@pytest.mark.parametrize(("keep", "kept"), [("best", 2), ("last", 3)])
def test_a_late_collapse_is_flagged_and_the_best_weights_kept(tmp_path, monkeypatch, keep, kept):
    robust, weights = iter([0.5, 0.8, 0.1]), []

    def scripted(_, model, **__):
        weights.append(model[0].weight.detach().clone())
        return Measures(clean=0.9, robust=next(robust), loss=1)

    monkeypatch.setattr(HeldOutCheck, "measures", scripted)
    monkeypatch.setattr(Validator, "review", lambda *_, **__: None)
    model, result = trained(tmp_path, "fgsm-rs", keep=keep)
    assert codes(result) == ["training-collapsed"]
    assert (result.kept_epoch, result.best_epoch) == (kept, 2)
    assert [torch.equal(model[0].weight, weight) for weight in weights] == [kept == n for n in (1, 2, 3)]
    assert "Epoch 2's weights were kept." in for_another_epoch(result, 2)[0].message
    assert "Epoch 2 was the best" in for_another_epoch(result, 3)[0].message


def test_a_random_network_that_seldom_errs_is_not_taken_for_a_fooled_one(tmp_path):
    model = Brightness(lambda shift, _: torch.rand(len(shift)) < 0.03)
    model.register_forward_hook(lambda _, __, logits: logits * (1 + torch.rand(len(logits), 1)))
    assert codes(trained(tmp_path, model=model, **FROZEN)[1]) == []
