"""A fine-tuning starts from the function that it was given."""

from copy import deepcopy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import robustbench_nas as rb
from robustbench_nas.grids.schema import Block
from robustbench_nas.models.traits import bears_marks_of_training
from robustbench_nas.planning.resolving.names import resolve_block
from tests.training.helpers import IMAGES

X, Y = 1 - 0.5 * IMAGES.batch(torch.arange(600), "cpu"), IMAGES.labels[:600]
MEAN, STD = 0.847, 0.188
pytestmark = pytest.mark.filterwarnings("ignore:training-")


def network(classes=10, norm=True):
    middle = nn.BatchNorm2d(8) if norm else nn.Identity()
    return nn.Sequential(nn.Conv2d(1, 8, 3), middle, nn.SiLU(), nn.Flatten(), nn.Linear(288, classes))


def fitted(images, norm=True):
    model = network(norm=norm)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for rows in torch.randint(len(Y), (150, 64)):
        optimizer.zero_grad()
        F.cross_entropy(model(images[rows]), Y[rows]).backward()
        optimizer.step()
    return model.eval()


def tuned(model, dataset=(X, Y), out=None, **keys):
    keys = {"train.epochs": 1, "train.epoch_images": 64, "train.lr": 1e-9, "train.check_steps": 1} | keys
    return rb.train(model, dataset=dataset, eps=0.01, defense="fgsm-rs", set=keys, out=out, progress=False)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
@pytest.mark.parametrize("is_normalised", [False, True])
@pytest.mark.parametrize("from_a_file", [False, True])
@pytest.mark.slow
def test_at_no_rate_the_answers_stay(tmp_path, optimizer, is_normalised, from_a_file):
    images = (X - MEAN) / STD if is_normalised else X
    start, keys = fitted(images, norm=False), {"train.optimizer": optimizer}
    if from_a_file:
        torch.save(start.state_dict(), tmp_path / "start.pth")
        model = tuned(lambda: network(norm=False), **keys, **{"train.start_from": tmp_path / "start.pth"})
    else:
        model = tuned(start, **keys)
    # The dataset's mean and std come from a sample of its images.
    expected = start((X - model.mean) / model.std if is_normalised else X)
    assert (model.mean.item() > 0.8) == is_normalised
    torch.testing.assert_close(model(X), expected, atol=1e-3, rtol=1e-3)


@pytest.mark.slow
def test_a_mean_and_std_that_are_given_or_noted_in_the_checkpoint_are_used(tmp_path):
    start = fitted((X - 0.5) / 0.25, norm=False)
    torch.save({"model": start.state_dict(), "args": {"mean": [0.5], "std": [0.25]}}, tmp_path / "start.pth")
    noted = tuned(lambda: network(norm=False), **{"train.start_from": tmp_path / "start.pth"})
    for model in (noted, tuned(start, mean=0.5, std=0.25)):
        torch.testing.assert_close(model(X), start((X - 0.5) / 0.25), atol=1e-3, rtol=1e-3)
    with pytest.raises(rb.InputError, match="mean and std"):
        tuned(network, mean=0.5)


@pytest.mark.parametrize("is_normalised", [False, True])
@pytest.mark.parametrize("how", ["module", "file", "file for a factory of ten"])
@pytest.mark.slow
def test_other_classes_get_a_new_last_layer_and_batch_norm_tells_the_normalisation(
    tmp_path, is_normalised, how
):
    start, few = fitted((X - MEAN) / STD if is_normalised else X), Y < 4
    torch.save(start.state_dict(), tmp_path / "start.pth")
    given = {"module": start, "file": lambda: network(4), "file for a factory of ten": lambda: network()}[how]
    keys = {} if how == "module" else {"train.start_from": tmp_path / "start.pth"}
    model = tuned(given, (X[few], Y[few]), out=tmp_path, **keys)
    assert (model(X).shape[1], model.mean.item() > 0.8) == (4, is_normalised)
    torch.testing.assert_close(model.model[0].weight, start[0].weight)
    reopened = rb.load_model(next(tmp_path.glob("stages/*/model.safetensors")), plugins=[given])
    torch.testing.assert_close(reopened(X), model(X))


def test_a_checkpoint_that_differs_in_more_than_its_classes_is_refused(tmp_path):
    state = network(4).state_dict() | {"0.weight": torch.ones(8, 3, 3, 3)}
    torch.save(state, tmp_path / "start.pth")
    with pytest.raises(rb.InputError, match="another shape"):
        tuned(network, **{"train.start_from": tmp_path / "start.pth"})


@pytest.mark.parametrize("is_in_train_mode", [False, True])
@pytest.mark.slow
def test_frozen_layers_keep_their_weights_and_statistics(is_in_train_mode):
    start = fitted(X).train(is_in_train_mode)
    start[:2].requires_grad_(False)
    model = tuned(start, (X.flip(3), Y), **{"train.lr": 0.01, "train.average": 0.5}).model
    for name, tensor in start.state_dict().items():
        assert torch.equal(model.state_dict()[name], tensor) == (not name.startswith("4.")), name


def test_a_new_module_is_trained_as_one_from_a_factory_is():
    trained = tuned(network())
    assert trained.mean.item() > 0.8
    assert trained.model[1].num_batches_tracked > 0


@pytest.mark.parametrize("name", ["lenet", "resnet", "wrn:depth=10,width=2", "fastnet", "timm:test_vit"])
def test_new_weights_bear_no_marks_of_training(name):
    assert not bears_marks_of_training(rb.create_model(name, dataset="digits"))


@pytest.mark.parametrize("norm", [False, True])
def test_a_trained_body_under_a_new_head_does(norm):
    model = deepcopy(fitted(X, norm))
    model[4] = nn.Linear(288, 10) if norm else nn.Sequential(model[4], nn.Linear(10, 3))
    assert bears_marks_of_training(model)


@pytest.mark.parametrize(
    ("name", "is_pretrained"),
    [
        ("timm:resnet18.a1_in1k", True),
        ("torchvision:resnet18.IMAGENET1K_V1", True),
        ("hf:microsoft/resnet-50", True),
        ("timm:resnet18", False),
        ("timm:resnet18.a1_in1k,pretrained=false", False),
    ],
)
def test_a_name_of_published_weights_starts_from_them(tmp_path, name, is_pretrained):
    resolved = resolve_block(Block(dataset="digits", eps=0.1, models=name), tmp_path)
    assert resolved.models[name].options["pretrained"] == is_pretrained


def test_a_model_file_is_trained_from_its_own_weights(tmp_path):
    start = tuned("lenet:width=0.1", out=tmp_path, **{"train.lr": 0.003})
    torch.testing.assert_close(tuned(next(tmp_path.glob("stages/*/model.safetensors")))(X), start(X))


def test_a_checkpoint_without_a_head_gets_a_new_one(tmp_path):
    start = fitted(X)
    torch.save(start[:4].state_dict(), tmp_path / "body.pth")
    model = tuned(network, **{"train.start_from": tmp_path / "body.pth"})
    torch.testing.assert_close(model.model[0].weight, start[0].weight)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_frozen_layers_of_torchscript_keep_their_statistics():
    start = fitted(X)
    start[:2].requires_grad_(False)
    model = tuned(lambda: torch.jit.script(deepcopy(start)), (X.flip(3), Y))
    assert torch.equal(model.state_dict()["model.1.running_mean"], start[1].running_mean)


def test_a_fixed_filter_or_a_table_of_positions_is_no_mark_of_training():
    model = nn.Sequential(nn.Conv2d(8, 8, 3, groups=8), nn.Linear(64, 64))
    model[0].weight.data[:] = torch.tensor([1.0, 2, 1]).outer(torch.tensor([1.0, 2, 1])) / 16
    model.positions = nn.Parameter((torch.arange(16.0)[:, None] / 1.3 ** torch.arange(32)).sin())
    assert not bears_marks_of_training(model)


def test_a_frozen_stage_of_a_new_network_keeps_every_tensor():
    def network():
        stage = nn.Sequential(nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4)).requires_grad_(False)
        return nn.Sequential(stage, nn.Flatten(), nn.Linear(144, 10))

    keys = {"train.epochs": 1, "train.epoch_images": 320}
    model = rb.train(network, dataset="digits", eps=0.1, defense="trades:steps=1", set=keys, progress=False)
    (norm,) = (layer for layer in model.modules() if isinstance(layer, nn.BatchNorm2d))
    assert not norm.running_mean.any() and not norm.num_batches_tracked
