"""A replayed step trains as the code does, or is not used."""

import random
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import robustbench_nas as rb
from tests.device.simulated import simulated
from tests.training.helpers import small_network, trainer_of

DEVICES = ["simulated", pytest.param("cuda", marks=pytest.mark.cuda)]
STEPS = {"epoch_images": 96, "batch_size": 8, "epochs": 2, "eps_warmup": 0.8}


@pytest.fixture
def replays(kind, monkeypatch):
    with simulated() if kind == "simulated" else nullcontext():
        counted, graph = [], type(torch.cuda.CUDAGraph())
        replay = graph.replay
        monkeypatch.setattr(graph, "replay", lambda self: counted.append(replay(self)))
        yield counted


def weights_after(defense="fgsm-rs", make=small_network, epochs=1, **settings):
    trainer = trainer_of(defense, make(), "cuda", **STEPS | settings)
    losses = [trainer.run_epoch(epoch) for epoch in range(epochs)]
    return losses, {name: value.cpu() for name, value in trainer.model.state_dict().items()}


def assert_trains_alike(kind, **settings):
    tolerance = 1e-6 if kind == "simulated" else 2e-2
    found, expected = (weights_after(**settings, cuda_graphs=graphs) for graphs in (True, False))
    torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.parametrize(
    ("defense", "settings", "count"),
    [
        ("fgsm-rs", {"optimizer": "muon", "make": lambda: small_network(0.3), "epochs": 2}, 26),
        ("pgd:steps=2", {"awp": 0.01, "awp_from": 0.25}, 14),
        ("trades:steps=1", {"optimizer": "adam", "batch_parts": 2}, 13),
        ("rnn-adv:steps=1", {"precision": "bf16"}, 13),
    ],
)
def test_replayed_steps_give_the_weights_of_eager_ones(kind, replays, defense, settings, count, capsys):
    assert_trains_alike(kind, defense=defense, **settings)
    assert (capsys.readouterr().out, len(replays)) == ("", count)


class Counts(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x * (1 + (self.calls > 20))


class Draws(nn.Module):
    def forward(self, x):
        return x * (random.random() < 0.9)


class Reads(nn.Module):
    def forward(self, x):
        return x / float(x.detach().abs().max())


class Hides(nn.Module):
    """Its count is nowhere in the module."""

    def __init__(self):
        super().__init__()
        self.scale = iter(range(1, 1000)).__next__

    def forward(self, x):
        return x / self.scale()


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.parametrize(
    ("layer", "reason"),
    [(Counts, "Counts.calls"), (Draws, "`random`"), (Reads, "waits for the GPU"), (Hides, "other weights")],
)
@pytest.mark.slow
def test_a_model_that_a_graph_would_freeze_trains_eagerly_and_says_why(kind, replays, layer, reason, capsys):
    if layer is Hides:  # The capture takes two of its counts, so it trains on, but not as it would have.
        weights_after(make=lambda: nn.Sequential(*small_network(), layer()))
    else:
        assert_trains_alike(kind, make=lambda: nn.Sequential(*small_network(), layer()), epochs=2)
    (message,) = capsys.readouterr().out.splitlines()
    assert reason in message
    assert len(replays) == 4 * (layer is Hides)


@pytest.mark.parametrize("kind", DEVICES)
def test_a_defense_that_follows_the_progress_is_never_frozen(kind, replays, capsys):
    weights_after("ibp")
    assert ("the defense may change" in capsys.readouterr().out, replays) == (True, [])


@pytest.mark.parametrize("kind", DEVICES)
@pytest.mark.filterwarnings("ignore:search-near-chance")
@pytest.mark.slow
def test_a_search_captures_each_trials_network(kind, replays, tmp_path):
    keys = {"cells": 1, "nodes": 2, "reductions": [], "channels": 4, "ops": ["dil3", "skip"], "trials": 2}
    keys |= {
        "epoch_images": 96,
        "batch_size": 8,
        "held_out": 16,
        "space": "edges",
        "scorer": "shared-weights",
    }
    rb.search(strategy="random", dataset="digits", eps=0.1, device="cuda", out=tmp_path, set={"search": keys})
    assert len(replays) == 2 * 13
