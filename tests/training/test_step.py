"""The step is a function of its tensors, so that a recording of it can take the place of the code."""

from copy import deepcopy

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.runtime.process_group import ProcessGroup
from robustbench_nas.training.loop.batches import Batch
from robustbench_nas.training.step.optimizers import SGD
from robustbench_nas.training.step.shards import shard_of
from tests.training.helpers import IMAGES, small_network, trainer_of


def inputs(number):
    rows = torch.arange(8) + 8 * number
    schedule = [(0.05, 0.01), (0.1, 0.02), (0.2, 0.005), (0.15, 0.03)][number]
    return IMAGES.batch(rows, "cpu"), IMAGES.labels[rows], rows, *map(torch.tensor, (*schedule, 7**number))


@pytest.mark.parametrize(
    ("defense", "settings"),
    [
        ("fgsm-rs", {"optimizer": "muon"}),
        ("pgd:steps=2,start=mixed,mode=batch", {"optimizer": "adam", "batch_parts": 2}),
        ("trades:steps=2", {"nesterov": True, "cycle_momentum": True, "awp": 0.01}),
        ("rnn-adv:steps=2", {"optimizer": "adam"}),
        ("rnn-trades:steps=2", {}),
        ("gaussian", {"threat": ThreatModel.parse(0.5, "l2")}),
    ],
)
def test_a_step_that_was_traced_once_gives_the_eager_weights_for_other_inputs(defense, settings):
    def step_of(trainer):
        shard = shard_of(8, settings.get("batch_parts", 1), ProcessGroup())
        trainer.step.perturbs_weights = "awp" in settings
        return lambda x, y, ids, *numbers: trainer.step(Batch(x, y, ids), shard, *numbers)

    eager, replayed = trainer_of(defense, **settings), trainer_of(defense, **settings)
    for number in range(4):
        step_of(eager)(*inputs(number))
    step_of(replayed)(*inputs(0))  # The optimisers make their state in the first step.
    recorded = make_fx(step_of(replayed))(*inputs(1))
    before = deepcopy(replayed.model.state_dict())
    with torch.no_grad():
        for number in (2, 3):
            recorded(*inputs(number))
    found, expected = (one.state_dict() for one in (replayed, eager))
    torch.testing.assert_close(found["model"], expected["model"], rtol=0, atol=1e-6)
    torch.testing.assert_close(found["defense"]["modules"], expected["defense"]["modules"], rtol=0, atol=1e-6)
    assert not torch.allclose(before["0.weight"], replayed.model[0].weight, atol=1e-4)


@pytest.mark.parametrize("nesterov", [False, True])
def test_our_sgd_makes_the_updates_of_torchs(nesterov):
    options = {"lr": 0.1, "momentum": 0.8, "weight_decay": 0.01, "nesterov": nesterov}
    ours, theirs = small_network(), small_network()
    optimizers = SGD(ours.parameters(), options), torch.optim.SGD(theirs.parameters(), **options)
    for number in range(3):
        for model, optimizer in zip((ours, theirs), optimizers, strict=True):
            optimizer.zero_grad()
            model(inputs(number)[0]).square().mean().backward()
            optimizer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


@pytest.mark.parametrize(("size", "parts", "processes"), [(128, 4, 2), (7, 3, 3), (3, 2, 2), (40, 6, 3)])
@pytest.mark.parametrize("has_copies", [False, True])
def test_the_processes_share_out_a_batch_and_no_example_is_in_two_parts(size, parts, processes, has_copies):
    ids = torch.randint(5, (size,)).sort().values if has_copies else torch.arange(size)
    shards = [shard_of(size, parts, ProcessGroup(rank, processes), ids) for rank in range(processes)]
    pieces = [rows for shard in shards if shard.counts for rows in shard.parts]
    assert [row for rows in pieces for row in rows] == list(range(size))
    assert min(map(len, pieces)) >= 2
    assert sum(len(ids[rows].unique()) for rows in pieces) == len(ids.unique())
    assert sum(sum(shard.fractions) for shard in shards) == pytest.approx(1)
