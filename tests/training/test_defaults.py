"""What is chosen for a training that names only a network, a dataset, eps and a defense."""

import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

import robustbench_nas as rb
from robustbench_nas.api.runs import plan_alone
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import load_split, open_dataset, resolve_dataset
from robustbench_nas.data.images import TensorImages
from robustbench_nas.data.traits import DataTraits, data_traits
from robustbench_nas.execution.options import Execution
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.grids.reading import read_overrides
from robustbench_nas.models.traits import NetworkTraits, network_traits
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.training.choosing.defaults import for_training
from robustbench_nas.training.loop.batches import BatchSource
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.settings import TrainSettings
from tests.command import rbnas
from tests.training.helpers import CPU, IMAGES, THREAT, small_network

PHOTOS = DataTraits(images=50_000, side=32, imbalance=1, is_symmetric=True)
CONVOLUTIONAL = network_traits(small_network())


def planned(kind, folder, *settings, **keys):
    keys = {"dataset": "digits", "eps": 0.1} | keys
    plan = plan_alone(kind, keys, read_overrides(settings), 0, folder, Execution(device="cpu")).plan
    return plan.specs[plan.stages[-1].key]


def chosen(network=CONVOLUTIONAL, data=PHOTOS, **written):
    return for_training(TrainSettings(**written), data, network, THREAT)


@pytest.mark.slow
def test_the_defaults_train_a_network_without_batch_norm_at_a_large_eps(tmp_path):
    done = rbnas("train", "lenet:width=0.25", "--dataset=digits", "--eps=0.2", "--defense=fgsm-rs",
                 "--set=train.epochs=6", "--out", tmp_path)  # fmt: skip
    result = rb.evaluate(
        rb.load_model(done.out.strip()), IMAGES.pixels[:200], IMAGES.labels[:200], eps=0.2, attacks=["pgd"]
    )
    assert result.clean_accuracy > 0.8 and result.robust_accuracy > 0.15
    settings = json.loads(next(tmp_path.glob("stages/*/spec.json")).read_text())["settings"]
    assert "linf eps 0.2" in done.err and f"lr={settings['lr']}" in done.err


@given(
    st.integers(4, 10**7),
    st.integers(1, 1024),
    st.integers(1, 10**9),
    st.booleans(),
    st.fixed_dictionaries(
        {},
        optional={
            "epochs": st.integers(1, 500),
            "epoch_images": st.integers(2, 10**6),
            "batch_size": st.integers(2, 4096),
            "lr": st.floats(1e-9, 10),
            "optimizer": st.sampled_from(["sgd", "adam", "muon"]),
            "held_out": st.just(0),
            "flip": st.booleans(),
        },
    ),
)
def test_chosen_keys_are_valid_and_never_replace_the_users(images, side, parameters, is_trained, written):
    network = NetworkTraits(parameters=parameters, kernels=3, matrices=1, is_trained=is_trained)
    keys = chosen(network, DataTraits(images, side, 1, True), **written)
    assert not keys.keys() & written.keys()
    TrainSettings(**written | keys)


@pytest.mark.parametrize(
    ("network", "optimizer"),
    [
        (small_network(), "muon"),
        (nn.Sequential(nn.Conv2d(1, 4, 3), nn.Linear(4, 4), nn.Linear(4, 4)), "muon"),
        (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)), "adam"),
        (nn.Sequential(nn.Conv2d(1, 8, 4), nn.TransformerEncoderLayer(8, 2, 8)), "adam"),
        (nn.Sequential(*(nn.Conv2d(4, 4, 3) for _ in range(12))), "adam"),
    ],
)
def test_the_optimiser_follows_the_network(network, optimizer):
    assert chosen(network_traits(network))["optimizer"] == optimizer


@pytest.mark.parametrize(
    ("is_trained", "lr", "optimizer"), [(False, 1e-3, "adam"), (False, 0.05, "muon"), (True, 0.2, "sgd")]
)
def test_a_users_rate_gets_an_optimiser_that_takes_it(is_trained, lr, optimizer):
    network = NetworkTraits(10**7, 20, 1, 0.99, has_norms=True, is_trained=is_trained)
    assert chosen(network, lr=lr)["optimizer"] == optimizer


def test_only_a_long_training_is_cropped():
    assert [chosen(epochs=epochs)["pad"] for epochs in (3, 12, 30)] == [0, 2, 4]


@pytest.mark.parametrize(
    ("eps", "defense", "options"),
    [
        (0.3, "trades:steps=2", {"mode": "batch", "start": "mixed", "step": 0.24}),
        (0.3, "trades:mode=eval,start=authors,step=0.01", {"mode": "eval", "start": None, "step": 0.01}),
        (0.3, "fgsm-rs", {"clip_start": False}),
        (0.031, "trades", {"mode": "eval", "start": None, "step": None}),
    ],
)
def test_the_attack_follows_the_threat_unless_its_options_are_written(tmp_path, eps, defense, options):
    found = planned("train", tmp_path, models="lenet", eps=eps, defenses=defense).defense.options
    assert {key: found.get(key) for key in options} == options


def on_coloured_grounds(images):
    """Digits as on house numbers: larger, off centre, and light or dark."""
    generator = torch.Generator().manual_seed(0)
    ink = F.pad(F.interpolate(images.batch(torch.arange(len(images)), "cpu"), 24, mode="bilinear"), [4] * 4)
    shifts = torch.randint(-3, 4, (len(ink), 2), generator=generator).tolist()
    ink = torch.stack([one.roll(shift, (1, 2)) for one, shift in zip(ink, shifts, strict=True)])
    ground, colour = torch.rand(2, len(ink), 3, 1, 1, generator=generator)
    return TensorImages(ground.lerp(colour, ink), images.labels)


def test_digits_are_not_symmetric_in_any_colours_but_randomly_mirrored_ones_are():
    pixels = IMAGES.pixels.clone()
    pixels[::2] = pixels[::2].flip(3)
    found = map(data_traits, (IMAGES, on_coloured_grounds(IMAGES), TensorImages(pixels, IMAGES.labels)))
    assert [traits.is_symmetric for traits in found] == [False, False, True]


@pytest.mark.slow
@pytest.mark.parametrize(("name", "is_symmetric"), [("mnist", False), ("cifar10", True)])
@pytest.mark.parametrize("count", [500, None])
def test_real_photographs_are_symmetric_and_real_digits_are_not(data_dir, name, is_symmetric, count):
    images = load_split(open_dataset(resolve_dataset(name), data_dir), "train", count)
    assert data_traits(images).is_symmetric == is_symmetric


@pytest.mark.parametrize("recipe", ["fast", "rice2020", "abanditnas-cifar10"])
def test_a_recipe_for_photographs_does_not_mirror_digits_unless_the_user_does(tmp_path, recipe):
    keys = {"recipe": recipe, "models": "lenet"}
    assert planned("train", tmp_path, **keys).settings.flip is False
    assert planned("train", tmp_path, "train.flip=true", **keys).settings.flip is True


def test_neither_a_recipes_eps_nor_its_step_carries_over_to_another_norm(tmp_path):
    keys = {"recipe": "zhang2019", "models": "lenet", "norm": "l2"}
    with pytest.raises(rb.InputError, match="eps"):
        planned("train", tmp_path, **keys, eps=None)
    assert planned("train", tmp_path, **keys, eps=0.5).defense.options["step"] is None


def test_a_published_recipe_leaves_nothing_to_choose_that_would_change_its_training(tmp_path):
    keys = {"recipe": "wong2020", "models": "lenet", "eps": None}
    specs = [
        planned("train", tmp_path, "train.flip=false", f"defaults={how}", **keys)
        for how in ("chosen", "fixed")
    ]
    assert specs[0].key == specs[1].key


def unequal_digits():
    zeros, ones = ((IMAGES.labels == label).nonzero()[:, 0] for label in (0, 1))
    return IMAGES.subset(torch.cat([zeros, ones[:10]]))


def test_unequal_classes_are_drawn_equally_often():
    images = unequal_digits()
    settings = TrainSettings(**chosen(data=data_traits(images)))
    source = BatchSource(Examples.of(images), None, settings, classes=2, seed=0, device=CPU)
    labels = torch.cat([batch.y for epoch in range(5) for batch, _ in source.epoch(epoch)])
    assert labels.float().mean() == pytest.approx(0.5, abs=0.06)
    assert chosen()["balance"] is False


@pytest.mark.parametrize(
    ("keys", "settings", "expected"),
    [
        ({}, [], ("surrogate", "residual", "training")),
        ({"strategies": "random"}, [], ("random", "residual", "training")),
        ({"strategies": "abandit"}, [], ("abandit", "edges", "shared-weights")),
        ({}, ["defaults=fixed"], ("abandit", "edges", "shared-weights")),
    ],
)
def test_a_search_takes_what_the_audits_favour_unless_it_names_the_papers(tmp_path, keys, settings, expected):
    spec = planned("search", tmp_path, *settings, **keys)
    assert (spec.strategy.name, spec.settings.space, spec.settings.scorer_name) == expected


@pytest.mark.parametrize(
    ("has_gpu", "named", "profile"),
    [(True, None, "paper"), (False, None, "laptop"), (False, "paper", "paper")],
)
def test_the_papers_tables_take_the_laptop_profile_for_want_of_a_gpu(has_gpu, named, profile):
    grid = load_grid("paper_tables", named, has_gpu=lambda: has_gpu)
    assert (grid.profile, grid.is_for_cpu) == (profile, profile == "laptop")


def test_the_paper_profile_trains_as_the_paper_does_on_mnist():
    plan = make_plan(load_grid("paper_tables", "paper", ["dataset=digits"]), ["table1"], None)
    specs = [spec for spec in plan.specs.values() if spec.kind in ("search", "train")]
    assert {(spec.settings.optimizer, spec.settings.lr, spec.settings.eps_scale) for spec in specs} == {
        ("sgd", 0.025, 1)
    }
    assert [spec.defense.options["clip_start"] for spec in specs if spec.defense.name == "fgsm-rs"] == [
        False
    ] * 8
    assert specs[0].threat == ThreatModel.parse(0.3)


def test_digits_anywhere_on_a_canvas_are_not_symmetric():
    canvas = F.pad(IMAGES.pixels, [0, 24, 0, 24])
    shifts = torch.randint(25, (len(canvas), 2)).tolist()
    moved = torch.stack([image.roll(shift, (1, 2)) for image, shift in zip(canvas, shifts, strict=True)])
    assert not data_traits(TensorImages(moved, IMAGES.labels)).is_symmetric


def test_one_small_class_with_a_direction_forbids_flips():
    pixels, others = IMAGES.pixels.clone(), torch.rand(len(IMAGES)) < 0.5
    others &= IMAGES.labels != 3
    pixels[others] = pixels[others].flip(3)
    rows = ((IMAGES.labels != 3) | (torch.arange(len(IMAGES)) < 400)).nonzero()[:, 0]
    assert not data_traits(TensorImages(pixels, IMAGES.labels).subset(rows)).is_symmetric


@pytest.mark.parametrize(
    ("written", "implied"),
    [
        ({"nesterov": True}, {"optimizer": "sgd"}),
        ({"lr": 0.1, "weight_decay": 5e-4}, {"optimizer": "sgd"}),
        ({"milestones": [0.5]}, {"schedule": "step"}),
    ],
)
def test_nothing_is_chosen_that_would_leave_a_users_key_idle(written, implied):
    assert implied.items() <= chosen(**written).items()


def test_a_recipe_that_keeps_the_best_epoch_can_train_on_every_image(tmp_path):
    assert planned("train", tmp_path, "train.held_out=0", recipe="rice2020").settings.keep == "last"
