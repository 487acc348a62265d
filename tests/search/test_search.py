import pytest
import torch

from robustbench_nas import InputError
from robustbench_nas.core.genotype import GenotypeNetwork, NetworkSize
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.models.building import build_model
from robustbench_nas.models.cost import count_parameters
from robustbench_nas.plugins.components import resolve
from robustbench_nas.searching.scorers.supernet import Supernet
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.size_cap import SizeCap
from robustbench_nas.searching.spaces.cells import CellSpace
from robustbench_nas.training.loop.checkpoints import Checkpoints
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.trainer import Trainer
from tests.search.shared import shared_search

DIGITS = open_dataset(resolve_dataset("digits"), None)
FGSM_RS, THREAT, CPU = resolve("defenses", "fgsm-rs"), ThreatModel.parse(0.1), torch.device("cpu")
SMALL = {"cells": 1, "nodes": 2, "reductions": (0,), "channels": 4, "ops": ("skip", "dil3", "gabor")}
SMALL |= {"batch_size": 32, "epoch_images": 64, "held_out": 64}


def searched(folder, seed=0, progress=lambda _: None, cap=None, **settings):
    return shared_search(
        folder, "abandit:repeats=1", SearchSettings(**SMALL | settings), CPU, seed, progress, cap
    )


def test_the_papers_space_has_sixty_edges_of_nine_ops():
    assert CellSpace(SearchSettings()).choices == (9,) * 60
    assert CellSpace(SearchSettings(space="nodes")).choices == (9, 18, 27, 36) * 6


@pytest.mark.parametrize(
    ("space", "choice", "second_node"),
    [
        ("edges", (0, 1, 2), [("gabor", 1)]),
        ("all-edges", (0, 1, 2), [("dil3", 0), ("gabor", 1)]),
        ("nodes", (0, 4), [("dil3", 1)]),
    ],
)
def test_the_final_network_keeps_the_edges_that_its_space_says(space, choice, second_node):
    (cell,) = CellSpace(SearchSettings(**SMALL, space=space)).final(choice, [0.9, 0.2, 0.3], seed=0).cells
    assert cell.reduction
    assert [[(edge.op, edge.source) for edge in node] for node in cell.nodes] == [[("skip", 0)], second_node]


def test_tied_edges_are_drawn_by_the_seed():
    space = CellSpace(SearchSettings())
    genotypes = [space.final([0] * 60, [0.5] * 60, seed) for seed in (0, 0, 1)]
    assert genotypes[0] == genotypes[1] != genotypes[2]
    assert {node[0].source for cell in genotypes[0].cells for node in cell.nodes} == {0, 1, 2, 3}


def test_only_the_sampled_ops_move_even_with_momentum_and_decay():
    settings = SearchSettings(**SMALL)
    space, supernet = CellSpace(settings), Supernet(DIGITS.info, settings)
    trainer = Trainer(
        supernet, Examples.of(DIGITS.load("train")), FGSM_RS, THREAT, settings, epochs=4, seed=0, device=CPU
    )
    supernet.select(space.sampled((2, 2, 2)))
    trainer.run_epoch(0)
    before = {name: value.clone() for name, value in supernet.named_parameters()}
    supernet.select(space.sampled((1, 1, 1)))
    trainer.run_epoch(1)
    moved = {name for name, value in supernet.named_parameters() if not torch.equal(value, before[name])}
    assert {name.split(".ops.")[2][0] for name in moved if ".ops." in name} == {"1"}


def test_a_seed_fixes_the_search_and_an_interruption_changes_nothing(tmp_path):
    def stop_midway(share):
        if share >= 0.5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        searched(tmp_path / "a", progress=stop_midway)
    shares = []
    resumed = searched(tmp_path / "a", progress=shares.append)
    assert len(shares) == 4
    assert resumed == searched(tmp_path / "b")
    assert len(resumed.trials) == 3 + 3 + 2
    assert resumed.trials != searched(tmp_path / "c", seed=1).trials
    states = [Checkpoints(tmp_path / name / "checkpoint.pt").restore()["trainer"]["model"] for name in "ab"]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_a_search_says_when_its_rewards_stay_near_chance(tmp_path):
    assert [warning.code for warning in searched(tmp_path / "a", lr=1e-9).warnings] == ["search-near-chance"]
    assert searched(tmp_path / "b", optimizer="adam", lr=0.05, epoch_images=768).warnings == ()


def test_the_reward_mixes_clean_and_robust_accuracy(tmp_path):
    settings = {"trials": 1, "optimizer": "adam", "lr": 0.05, "epoch_images": 512, "check_steps": 3}
    clean, mix, robust = (
        searched(tmp_path / str(weight), scorer=f"shared-weights:objective={weight}", **settings)
        .trials[0]
        .reward
        for weight in (0, 0.25, 1)
    )
    assert robust < clean
    assert mix == pytest.approx(0.75 * clean + 0.25 * robust)


def test_the_network_found_keeps_to_the_cap_on_parameters(tmp_path):
    size = NetworkSize(channels=8)
    found = searched(tmp_path / "a", space="nodes", cap=SizeCap(parameters=1500, size=size)).genotype
    assert (
        count_parameters(build_model(GenotypeNetwork(genotype=found, size=size), DIGITS.info, seed=0)) <= 1500
    )
    with pytest.raises(InputError, match="the smallest has"):
        searched(tmp_path / "b", space="nodes", trials=1, cap=SizeCap(parameters=10, size=size))
