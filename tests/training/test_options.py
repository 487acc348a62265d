"""Schedules, optimisers and labels, against torch's own or values worked out by hand."""

import csv

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from torch import nn
from torch.nn import functional
from torch.optim import lr_scheduler

from robustbench_nas import InputError
from robustbench_nas.data.mixing import Mixing
from robustbench_nas.plugins.registry import available
from robustbench_nas.training.settings import TrainSettings
from tests.training.helpers import IMAGES, small_network, stop, trained, trainer_of

ONE_STEP = {"epochs": 1, "epoch_images": 8, "batch_size": 8}


def warmed_up(optimizer, after):
    rise = lr_scheduler.LambdaLR(optimizer, lambda step: step / 4)
    return lr_scheduler.SequentialLR(optimizer, [rise, after], [4])


@pytest.mark.parametrize(
    ("settings", "torchs"),
    [
        ({"schedule": "step"}, lambda o: lr_scheduler.MultiStepLR(o, [10, 15])),
        (
            {"schedule": "step", "milestones": ["3/20"], "step_factor": 0.5},
            lambda o: lr_scheduler.MultiStepLR(o, [3], 0.5),
        ),
        ({"schedule": "linear"}, lambda o: lr_scheduler.LinearLR(o, 1, 0, 20)),
        ({"schedule": "linear", "warmup": 0.2}, lambda o: warmed_up(o, lr_scheduler.LinearLR(o, 1, 0, 16))),
        (
            {"schedule": "linear", "warmup": 0.2},
            lambda o: warmed_up(o, lr_scheduler.LinearLR(o, 1, 0, 16)),
        ),
        ({"warmup": 0.2}, lambda o: warmed_up(o, lr_scheduler.CosineAnnealingLR(o, 16))),
    ],
)
def test_a_schedule_is_torchs(settings, torchs):
    optimizer = torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=0.025)
    scheduler = torchs(optimizer)
    for step in range(20):
        assert TrainSettings(**settings).learning_rate(step / 20) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()


@pytest.mark.parametrize(
    ("settings", "hint"),
    [
        ({"milestones": [100, 150]}, '"100/EPOCHS"'),
        ({"awp_from": 10}, '"10/EPOCHS"'),
        ({"held_out": 0, "keep": "best"}, 'keep = "last"'),
        ({"held_out": 1}, "at least 2"),
        ({"extra_images": "more.npz"}, "extra_share"),
    ],
)
def test_a_setting_that_cannot_be_meant_is_refused_with_its_hint(settings, hint):
    with pytest.raises(ValidationError, match=hint):
        TrainSettings(**settings)


def first_update(**settings):
    trainer = trainer_of("standard", schedule="step", milestones=[], clip=0, **ONE_STEP | settings)
    trainer.run_epoch(0)
    before = small_network().state_dict()
    return {name: value.detach() - before[name] for name, value in trainer.model.named_parameters()}


def test_nesterovs_first_step_is_longer_by_the_momentum():
    torch.testing.assert_close(first_update(nesterov=True)["5.weight"], 1.9 * first_update()["5.weight"])


def test_batch_norm_alone_can_be_spared_the_decay():
    spared, decayed = first_update(weight_decay=2, decay_batch_norm=False), first_update(weight_decay=2)
    assert torch.equal(spared["0.weight"], decayed["0.weight"])
    assert torch.equal(spared["1.weight"], first_update(weight_decay=0)["1.weight"])
    torch.testing.assert_close(spared["1.weight"] - decayed["1.weight"], torch.full((8,), 0.01 * 2))


def test_the_loss_is_smoothed_as_torch_does_and_the_attack_is_not():
    def attacked(smoothing):
        trainer, seen = trainer_of(label_smoothing=smoothing, **ONE_STEP), []
        trainer.model.register_forward_hook(lambda _, inputs, logits: seen.append((inputs[0], logits)))
        return trainer.run_epoch(0), *seen[-1], next(trainer.batches.epoch(0))[0].y

    loss, x_adv, logits, y = attacked(0.8)
    assert loss == pytest.approx(functional.cross_entropy(logits, y, label_smoothing=0.8).item())
    assert torch.equal(x_adv, attacked(0)[1])


@given(st.sampled_from([(1, 0), (0, 1), (0.2, 2)]), st.integers(1, 9), st.integers(1, 9), st.integers(0, 99))
def test_a_mixed_label_gives_each_class_its_share_of_the_pixels(alphas, height, width, seed):
    # Each image lights only the channel of its class.
    labels = torch.eye(5)
    mixing, x = (
        Mixing(mixup=alphas[0], cutmix=alphas[1]),
        labels[:, :, None, None].expand(5, 5, height, width),
    )
    mixed, probabilities = mixing.apply(x, labels, mixing.draw(5, height, width, seed))
    torch.testing.assert_close(mixed.mean((2, 3)), probabilities)
    torch.testing.assert_close(probabilities.sum(1), torch.ones(5))


def test_mixup_blends_by_a_beta_share_and_cutmix_pastes_whole_pixels():
    x = (torch.arange(4000) % 2).float().view(-1, 1, 1, 1).expand(-1, 1, 8, 8)
    blended, pasted = (
        mixing.apply(x, x[:, 0, 0], mixing.draw(4000, 8, 8, 0))[0][::2]
        for mixing in (Mixing(mixup=2, cutmix=0), Mixing(mixup=0, cutmix=1))
    )
    # Beta(2, 2) has a mean of 1/2 and a variance of 1/20.
    assert (blended.mean().item(), blended.var().item()) == pytest.approx((0.5, 0.05), rel=0.06)
    assert pasted.unique().tolist() == [0, 1]
    assert 0.1 < pasted.mean() < 0.5


@pytest.mark.parametrize(
    "name", [name for name in available("defenses") if name not in ("ibp", "mtl-ibp", "gaussian")]
)
def test_every_defense_but_the_certified_takes_soft_labels(name):
    soft = {"mixup": 1, "cutmix": 1, "label_smoothing": 0.1}
    name += "" if name in ("standard", "fgsm-rs", "n-fgsm") else ":steps=1"
    hard = trainer_of(name, **ONE_STEP).run_epoch(0)
    assert trainer_of(name, **ONE_STEP, **soft).run_epoch(0) != hard
    assert trainer_of(name, **ONE_STEP, label_smoothing=1e-6).run_epoch(0) == pytest.approx(hard, rel=1e-4)


PLUGIN = """
from torch.nn.functional import cross_entropy
class Mine:
    shares = []
    def set_progress(self, done):
        self.shares.append(done)
    def __call__(self, model, x, y, *_):
        return cross_entropy(model(x), y.long())
"""


def test_a_plugin_is_told_the_progress_and_never_handed_soft_labels(install_plugin):
    install_plugin("progressing", PLUGIN, defenses={"mine": "Mine"})
    trainer = trainer_of("mine", epochs=2, epoch_images=64, awp=0.01)
    trainer.run_epoch(1)
    assert trainer.defense.shares == [0.625, 0.875]
    with pytest.raises(InputError, match="Set cutmix = 0 and awp = 0"):
        trainer_of("mine", cutmix=1, awp=0.01, awp_from=0)


def test_awp_from_starts_then_and_adds_one_pass():
    def passes_and_losses(**settings):
        trainer, passes = trainer_of("pgd:steps=3", **ONE_STEP | {"epochs": 2}, **settings), []
        trainer.model.register_forward_hook(lambda *_: passes.append(None))
        return [(trainer.run_epoch(epoch), len(passes)) for epoch in range(2)]

    plain, late = passes_and_losses(), passes_and_losses(awp=0.05, awp_from=0.5)
    assert late[0] == plain[0]
    assert late[1][0] > plain[1][0]
    assert (plain[1][1], late[1][1], passes_and_losses(awp=0.05)[1][1]) == (8, 9, 16)


def test_with_nothing_held_out_every_image_trains_and_the_last_epoch_is_kept(tmp_path):
    model, sizes = small_network(), []
    model.register_forward_hook(lambda layer, inputs, _: sizes.append(len(inputs[0]) * layer.training))
    _, result = trained(
        tmp_path, "standard", model=model, held_out=0, epochs=2, epoch_images=None, batch_size=999
    )
    assert sum(sizes) == 2 * len(IMAGES)
    assert (result.kept_epoch, result.best_epoch, result.epochs[1].robust) == (2, None, None)


def curves(folder):
    with (folder / "curves.csv").open() as file:
        return [(int(row["epoch"]), float(row["loss"]), float(row["robust"])) for row in csv.DictReader(file)]


def test_the_curves_grow_with_each_epoch_and_survive_an_interruption(tmp_path):
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, "standard", progress=stop)
    lengths = []
    _, result = trained(tmp_path, "standard", progress=lambda _: lengths.append(len(curves(tmp_path))))
    assert lengths == [2, 3]
    assert curves(tmp_path) == [(i + 1, epoch.loss, epoch.robust) for i, epoch in enumerate(result.epochs)]


def test_tensorboard_reads_the_curves(tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    _, result = trained(tmp_path, "standard", tensorboard=True)
    points = events.EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    assert {point.step: point.value for point in points} == pytest.approx(
        {i + 1: epoch.loss for i, epoch in enumerate(result.epochs)}
    )
