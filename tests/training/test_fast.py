"""The parts of the recipe `fast`."""

import copy
from pathlib import Path

import pytest
import torch
from torch import nn

import robustbench_nas as rb
from robustbench_nas.data.built_in.digits import Digits
from robustbench_nas.defenses.adversarial import FGSMRandomStart
from robustbench_nas.models.zoo.fastnet import fastnet, side_by_side
from robustbench_nas.training.recipes.fast import fast
from robustbench_nas.training.step.muon import Muon, orthogonalised


@pytest.mark.parametrize("shape", [(3, 32, 32), (1, 28, 28), (1, 8, 12), (2, 4, 4)])
def test_side_by_side_gives_the_plain_features_gradients_and_statistics(shape):
    info = rb.DataInfo(
        name="any", channels=shape[0], height=shape[1], width=shape[2], classes=2, mean=[0], std=[1]
    )
    plain = fastnet(info, width=0.2).body.double()
    joined, x = copy.deepcopy(plain), torch.rand(5, *shape, dtype=torch.float64, requires_grad=True)
    results = []
    for body, features in ((plain, plain(x)), (joined, side_by_side(joined, x))):
        gradients = torch.autograd.grad(features.sin().sum(), [x, *body.parameters()])
        results.append([features, *gradients, *body.buffers()])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("side", [4, 8, 16, 22, 24, 28, 32])
def test_the_weights_gradients_in_bf16_are_those_in_float32(side):
    info = rb.DataInfo(name="any", channels=3, height=side, width=side, classes=2, mean=[0], std=[1])
    model = fastnet(info, width=0.3)
    kernels = [weight for weight in model.parameters() if weight.dim() == 4]
    for _ in range(5):  # A kernel that reads stale memory is right now and then.
        x, y = torch.randn(16, 3, side, side), torch.arange(16) % 2
        with torch.autocast("cpu", torch.bfloat16):
            logits = model(x)
        rounded, exact = (
            torch.autograd.grad(nn.functional.cross_entropy(outputs, y), kernels)
            for outputs in (logits.float(), model(x))
        )
        for found, truth in zip(rounded, exact, strict=True):
            assert (found - truth).norm() < 0.1 * truth.norm()


@pytest.mark.parametrize("shape", [(6, 40), (40, 6)])
def test_orthogonalising_keeps_the_singular_vectors_and_evens_out_the_values(shape):
    left, _, right = torch.linalg.svd(torch.randn(shape, generator=torch.Generator().manual_seed(0)), False)
    middle = left.T @ orthogonalised(left * torch.logspace(0, -1.3, 6) @ right) @ right.T
    assert (middle - middle.diag().diag()).abs().max() < 1e-4
    assert 0.6 < middle.diag().min() <= middle.diag().max() < 1.25


def test_muon_resumes_from_its_state():
    def make(model):
        return Muon(
            [{"params": model.parameters()}], momentum=0.8, weight_decay=0, dtype=torch.float32, fused=True
        )

    def step(model, optimizer):
        optimizer.zero_grad()
        model(x).square().sum().backward()
        optimizer.step()

    x, first = torch.rand(4, 2, 5, 5), nn.Conv2d(2, 4, 3)
    optimizer = make(first)
    step(first, optimizer)
    second = copy.deepcopy(first)
    resumed = make(second)
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    step(first, optimizer)
    step(second, resumed)
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    assert first.weight.norm().item() == pytest.approx(2, abs=0.05)


def test_the_generalised_cross_entropy_is_its_papers():
    logits, y = torch.tensor([[0.25, 0.75]]).log(), torch.tensor([0])
    assert FGSMRandomStart(gce=0.5).training_loss(nn.Identity(), logits, logits, y) == pytest.approx(1)


@pytest.mark.parametrize("length", [0.01, 0.25, 1, 8])
def test_every_length_has_whole_batches(length):
    keys = fast(length=length)["train"]
    assert keys["epoch_images"] % keys["batch_size"] == 0
    assert keys["epoch_images"] <= 50_000 - keys["held_out"]


@pytest.mark.slow
def test_the_recipe_learns_digits():
    settings = {"train.flip": False, "train.epochs": 4, "train.batch_size": 64}
    model = rb.train(
        "fastnet:width=0.3", dataset="digits", eps=0.05, recipe="fast", set=settings, progress=False
    )
    images = Digits(Path()).load("test")
    x, y = images.batch(torch.arange(200), "cpu"), images.labels[:200]
    assert rb.evaluate(model, x, y, eps=0.05, attacks="pgd:steps=5").robust_accuracy > 0.75
