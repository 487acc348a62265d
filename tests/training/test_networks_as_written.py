"""A training takes networks, defenses and images in the forms in which people write them."""

import logging
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.nn import functional as F

import robustbench_nas as rb
from robustbench_nas.data.datasets import resolve_dataset
from robustbench_nas.data.reading.extra_images import ExtraImages
from robustbench_nas.planning.resolving.inputs import Inputs
from robustbench_nas.plugins.objects import named
from robustbench_nas.stages.inputs import open_data
from robustbench_nas.training.step.defense_state import parameters_to_train
from tests.training.helpers import DIGITS, IMAGES, trainer_of

X, Y = IMAGES.batch(torch.arange(400), "cpu"), IMAGES.labels[:400]
pytestmark = pytest.mark.filterwarnings("ignore:training-")


class Written(nn.Module):
    def __init__(self, before=lambda x: x, after=lambda logits, _: logits, classes=10):
        super().__init__()
        self.before, self.after = before, after
        self.body = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.SiLU(), nn.Flatten())
        self.head = nn.Linear(144, classes)

    def forward(self, x):
        return self.after(self.head(self.body(self.before(x))), self.training)


def train(model, defense="pgd:steps=2", dataset=(X, Y), **keys):
    keys = {
        "epochs": 1,
        "held_out": 20,
        "check_steps": 1,
        "batch_size": 40,
        "optimizer": "sgd",
        "lr": 0.1,
    } | keys
    keys = {f"train.{key}": value for key, value in keys.items()}
    return rb.train(model, dataset=dataset, eps=0.1, defense=defense, set=keys, progress=False)


@pytest.fixture(scope="module")
def plain():
    return train(Written).state_dict()


FORMS = {
    "softmax": {"after": lambda logits, _: logits.softmax(1)},
    "sigmoid": {"after": lambda logits, _: logits.sigmoid()},
    "dict": {"after": lambda logits, _: {"logits": logits, "other": -logits}},
    "auxiliary head": {"after": lambda logits, training: (logits, -logits) if training else logits},
    "unsqueezed": {"after": lambda logits, _: logits[..., None, None]},
    "rounding": {"before": lambda x: (x * 2**20).round() / 2**20},
    "detach": {"before": lambda x: x.detach()},
    "numpy": {"before": lambda x: torch.from_numpy(x.detach().numpy().copy())},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.slow
def test_a_disguised_network_learns_the_weights_that_the_plain_one_does(plain, form):
    torch.testing.assert_close(train(partial(Written, **FORMS[form])).state_dict(), plain, atol=2e-3, rtol=0)


def test_a_scale_on_the_logits_is_a_part_of_the_training(plain):
    scaled = train(partial(Written, after=lambda logits, _: logits / 100)).state_dict()
    assert not torch.allclose(scaled["model.head.weight"], plain["model.head.weight"], atol=0.01)


@pytest.mark.parametrize("after", [lambda logits, _: logits[:, 0], lambda logits, _: logits.sigmoid()])
def test_one_output_stands_for_two_classes(after):
    x, y = X[Y < 2], Y[Y < 2]
    model = train(partial(Written, after=after, classes=1), dataset=(x, y), epochs=5)
    assert rb.evaluate(model, x, y, eps=0.1, attacks=["fgsm"]).robust_accuracy > 0.9


def test_a_network_with_no_gradient_for_its_images_is_refused_unless_it_needs_none():
    blind = partial(Written, before=torch.zeros_like)
    with pytest.raises(RuntimeError, match="no gradient"):
        train(blind)
    assert train(blind, "standard")(X).shape == (400, 10)


class Adapted(nn.Linear):
    """A low-rank adapter, which eval mode adds into the frozen weight."""

    def __init__(self):
        super().__init__(64, 10)
        nn.init.constant_(self.weight, 0.01).requires_grad_(False)
        self.down, self.up = nn.Parameter(torch.randn(4, 64) / 8), nn.Parameter(torch.zeros(10, 4))

    def train(self, mode=True):
        if mode != self.training:
            self.weight.data += (-1 if mode else 1) * (self.up @ self.down).data
        return super().train(mode)

    def forward(self, x):
        x = x.flatten(1)
        return super().forward(x) + (x @ self.down.T @ self.up.T if self.training else 0)


@pytest.mark.parametrize("average", [0, 0.5])
def test_an_adapter_that_eval_mode_merges_is_stored_once(average):
    layer = train(Adapted, "trades:steps=1", epochs=2, average=average).model.train()
    assert layer.up.abs().max() > 0.05
    torch.testing.assert_close(layer.weight, torch.full((10, 64), 0.01))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
def test_a_network_that_cannot_be_copied_is_averaged_and_checked(recwarn):
    train(
        lambda: nn.Sequential(nn.Flatten(), nn.utils.weight_norm(nn.Linear(64, 10))),
        "trades:steps=1,mode=eval",
        average=0.5,
    )
    assert not [one for one in recwarn if "unchecked" in str(one.message)]


def test_an_average_longer_than_the_training_forgets_its_start(plain):
    distances = [
        (
            train(Written, average=0.999, average_warmup=warm).model.head.weight - plain["model.head.weight"]
        ).norm()
        for warm in (True, False)
    ]
    assert distances[0] < distances[1] / 3


def test_images_of_thirteen_bands_train_and_reopen():
    bands = X * torch.linspace(0.4, 1, 13).view(1, 13, 1, 1)
    assert train("lenet:width=0.1", "standard", (bands, Y)).mean.shape == (13, 1, 1)


class Tempered:
    def __init__(self):
        self.temperature, self.kernel = nn.Parameter(torch.ones(())), nn.Conv2d(1, 1, 3, padding=1)
        self.teacher, self.critic = nn.Linear(10, 10).eval(), nn.Linear(10, 10)
        self.own = torch.optim.SGD(self.critic.parameters(), 0)

    def __call__(self, model, x, y, threat, generator):
        logits = model(self.kernel(x)) * self.temperature
        return F.cross_entropy(logits + self.teacher(logits) + self.critic(logits), y)


class TemperedModule(Tempered, nn.Module):
    def __init__(self):
        nn.Module.__init__(self)
        Tempered.__init__(self)


@pytest.mark.parametrize("kind", [Tempered, TemperedModule])
@pytest.mark.parametrize("optimizer", ["sgd", "muon"])
def test_a_defenses_parameters_are_trained_but_not_a_teachers_or_those_of_its_own_optimiser(kind, optimizer):
    defense = kind()
    parts = defense.temperature, defense.kernel.weight, defense.teacher.weight, defense.critic.weight
    before = [part.detach().clone() for part in parts]
    trainer_of(named("defenses", lambda: defense), optimizer=optimizer).run_epoch(0)
    changes = [(part - old).abs().max().item() for part, old in zip(parts, before, strict=True)]
    assert [0 < change < 0.1 for change in changes] == [True, True, False, False]


def test_parameters_in_the_loss_that_nothing_trains_are_reported():
    head = nn.Linear(10, 10)
    with pytest.warns(UserWarning, match="training-idle-parameters"):
        train(Written, lambda model, x, y, threat, generator: F.cross_entropy(head(model(x)), y))


@pytest.mark.slow
def test_a_compiled_attack_takes_no_gradient_of_the_weights():
    def operations(is_compiled):
        with patch.object(torch, "compile", partial(torch.compile, backend="aot_eager")):
            trainer = trainer_of("pgd:steps=5", epoch_images=32, compile=is_compiled)
        trainer.run_epoch(0)
        with torch.profiler.profile(record_shapes=True) as recorded:
            trainer.run_epoch(1)
        events = [event for event in recorded.events() if event.name == "aten::convolution_backward"]
        return sum(event.concrete_inputs[-1][1] for event in events)

    assert operations(True) == operations(False) == 1


def as_arrays(folder, test_rows):
    pixels = IMAGES.pixels[:40].numpy()
    np.savez(
        folder / "own.npz", x_train=pixels[:30], y_train=Y[:30], x_test=X[test_rows], y_test=Y[test_rows]
    )
    return folder / "own.npz"


def as_files(folder, test_rows):
    for split, rows in (("train", range(30)), ("test", test_rows)):
        for row in rows:
            (place := folder / "own" / split / str(row % 2)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(IMAGES.pixels[row, 0].numpy()).save(place / f"{split}{row}.png")
    return folder / "own"


@pytest.mark.parametrize("saved", [as_arrays, as_files])
def test_training_images_that_are_test_images_too_are_left_out(tmp_path, caplog, saved):
    with caplog.at_level(logging.WARNING):
        reference, _ = Inputs(None).training_images(
            resolve_dataset(str(saved(tmp_path, list(range(24, 40)))))
        )
    _, images = open_data(reference, None)
    assert sorted(images.batch(torch.arange(len(images)), "cpu").flatten(1).tolist()) == sorted(
        X[:24].flatten(1).tolist()
    )
    assert caplog.records[0].args[0] == 6


def test_a_test_set_that_holds_all_training_images_is_refused(tmp_path):
    with pytest.raises(rb.InputError, match="test image"):
        Inputs(None).training_images(resolve_dataset(str(as_arrays(tmp_path, list(range(40))))))


def test_extra_images_that_are_test_images_are_left_out(tmp_path):
    pixels = IMAGES.pixels[20:40].permute(0, 2, 3, 1).numpy()
    np.savez(tmp_path / "extra.npz", image=pixels, label=Y[20:40])
    extra = ExtraImages(tmp_path / "extra.npz", DIGITS.info)
    extra.leave_out(IMAGES.subset(torch.arange(25)))
    rows = torch.arange(len(extra))
    assert torch.equal(extra.batch(rows, "cpu"), X[25:40]) and torch.equal(extra.labels_at(rows), Y[25:40])
    data = {"train": (X[100:], Y[100:]), "test": (X[:25], Y[:25])}
    with pytest.warns(UserWarning, match="training-left-out-images: 5 "):
        train(Written, dataset=data, extra_images=tmp_path / "extra.npz", extra_share=0.5)


def test_an_average_leaves_masks_and_caches_alone():
    class Masked(Written):
        def __init__(self):
            super().__init__()
            self.register_buffer("mask", torch.tensor([0, -torch.inf]))
            self.register_buffer("cache", torch.zeros(1).expand(3), persistent=False)

    assert train(Masked, average=0.5).model.mask.tolist() == [0, -torch.inf]


@pytest.mark.parametrize("reads_features", [False, True])
@pytest.mark.slow
def test_a_users_loss_gets_the_logits_or_the_whole_output_that_it_was_written_for(reads_features):
    def loss(model, x, y, threat, generator):
        logits, features = model(x) if reads_features else (model(x), x)
        return F.cross_entropy(logits, y) + 0 * features.mean()

    model = train(partial(Written, **FORMS["auxiliary head"]), loss, epochs=3)
    assert (model(X).argmax(1) == Y).float().mean() > 0.8


def test_a_part_that_is_in_both_a_defenses_wrapper_and_its_loss_is_one_part():
    class Brightening(nn.Module):
        def __init__(self):
            super().__init__()
            self.front = nn.Conv2d(1, 1, 1)

        def wrap(self, model):
            return nn.Sequential(self.front, model)

        def forward(self, model, x, y, threat, generator):
            return 0 * model(x).sum() + (self.front.bias - 3).square().sum()

    assert train(Written, Brightening, momentum=0, epochs=3)[0].bias.item() == pytest.approx(3, abs=0.3)


def test_a_frozen_teacher_stays_as_it_is_in_any_mode_and_a_new_part_learns_in_any():
    defense = nn.ModuleDict({"teacher": Written().requires_grad_(False), "head": nn.Linear(10, 10)})
    for mode in (True, False):
        assert parameters_to_train(defense.train(mode)) == list(defense["head"].parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.float64])
def test_a_network_of_another_precision_trains_in_float32(dtype):
    assert train(lambda: Written().to(dtype))(X).dtype == torch.float32


def test_a_network_with_complex_weights_trains():
    class Filtering(Written):
        def __init__(self):
            super().__init__()
            self.filter = nn.Parameter(torch.ones(8, 5, dtype=torch.complex64))

        def forward(self, x):
            return super().forward(torch.fft.irfft2(torch.fft.rfft2(x) * self.filter))

    assert train(Filtering, optimizer="adam", lr=0.01).model.filter.imag.any()


def test_a_doubt_about_the_data_reaches_the_row_of_a_trained_model(tmp_path):
    np.savez(
        tmp_path / "dark.npz", x_train=X[:40] / 255, y_train=Y[:40], x_test=X[40:50] / 255, y_test=Y[40:50]
    )
    grid = {
        "dataset": tmp_path / "dark.npz",
        "eps": 0.001,
        "models": "lenet:width=0.1",
        "ranking_attack": "fgsm",
    }
    report = rb.bench(grid, out=tmp_path, set={"train.epochs": 1}, workers=1, progress=False)
    assert "dark-images" in report.records()[0]["warnings"]
