"""Searches whose trials are stages of their own."""

import json
import math
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_rel

import robustbench_nas as rb
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.results import Measures
from robustbench_nas.core.uncertainty import Sample
from robustbench_nas.plugins.components import resolve
from robustbench_nas.searching.loop import Search, TrialScorer, Unscored
from robustbench_nas.searching.scorers.protocol import squashed
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.spaces.opening import open_space
from robustbench_nas.store.claims import claim
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.status import read_status
from robustbench_nas.strategies.driver import CheckedStrategy, start_strategy
from robustbench_nas.training.validation.held_out import Answers, HeldOutCheck
from tests.command import rbnas
from tests.training.helpers import DIGITS

PLUGINS = Path(__file__).with_name("plugins.py")
DARTS = open_space(resolve("spaces", "darts:nodes=2"), SearchSettings(), DIGITS.info)


class Judged(TrialScorer):
    def __init__(self, seed, rewards):
        super().__init__(DARTS, seed)
        self.rewards = rewards

    def reward(self, genotype, rung):
        return self.rewards(genotype, rung)


def merit(genotype, rung=0):
    """Later rungs see what the first cannot."""
    return (1 + sum("sep" in op for op, _ in (genotype.reduce if rung else genotype.normal))) / 6


def rounds_of(strategy, trials, finalists=()):
    judged, rounds = {}, []
    start = partial(start_strategy, resolve("strategies", strategy), DARTS.choices, trials, 0)
    search = Search(start, Judged(0, lambda *trial: judged.get(trial)), finalists)
    while isinstance(outcome := search.run(), Unscored):
        rounds.append(outcome)
        judged |= {(one, outcome.rung): merit(one, outcome.rung) for one in outcome.genotypes}
    return outcome[0], rounds


def bench(out, strategies="random", workers=1, seeds=None, top=None, **search):
    search = {"space": f"{PLUGINS}:Widths", "scorer": "training:images=64", "trials": 4} | search
    train = {"epochs": 1, "epoch_images": 64, "held_out": 32, "check_steps": 1}
    grid = {"dataset": "digits", "eps": 0.1, "test_images": 20, "ranking_attack": "fgsm", "train": train}
    grid |= {"strategies": strategies, "search": search} | (top or {})
    return rb.bench(grid, out=out, workers=workers, seeds=seeds, progress=False)


def stored(out, kind, name="result.json"):
    return {file.parent.name: json.loads(file.read_text()) for file in out.glob(f"stages/{kind}-*/{name}")}


@pytest.mark.parametrize("strategy", ["random", "surrogate", "abandit", "evolution"])
def test_running_trials_at_once_changes_no_search(strategy):
    result, rounds = rounds_of(strategy, 20)
    start = start_strategy(resolve("strategies", strategy), DARTS.choices, 20, 0)
    for trial in result.trials:
        assert start.ask() == trial.choice
        start.tell(trial.choice, merit(DARTS.genotype(trial.choice, 0)))
    assert result.genotype == DARTS.genotype(start.recommend(), 0)
    assert len(rounds[0].genotypes) >= (20 if strategy == "random" else 7)
    assert sum(len(waited.genotypes) for waited in rounds) <= 22


def test_halving_trains_the_best_third_on_and_takes_the_last_rungs_winner():
    result, (first, second) = rounds_of("random", 18, finalists=[6])
    assert sorted(map(merit, second.genotypes)) == sorted(map(merit, first.genotypes))[-6:]
    assert merit(result.genotype, 1) == max(merit(one, 1) for one in second.genotypes)


def test_halving_warns_of_finalists_that_diverged_and_ranks_finalists_first():
    def run(reward):
        start = partial(start_strategy, resolve("strategies", "random"), DARTS.choices, 18, 0)
        return Search(start, Judged(0, reward), [6]).run()

    (warning,) = run(lambda genotype, rung: 0.0 if rung else merit(genotype))[0].warnings
    assert "6 of 24 trials earned nothing" in warning.message
    ranked = run(merit)[1]
    late = [merit(genotype, 1) for genotype in ranked[:6]]
    assert late == sorted(late, reverse=True) and len(ranked) == 18


@given(st.floats(-1e12, 1e12), st.floats(1e-3, 1e3))
def test_a_reward_keeps_the_order_of_scores(score, share):
    assert 0 < squashed(score) < squashed(score + share * max(1, abs(score))) < 1


def test_strategies_share_trials_and_each_is_charged_for_all_that_it_used(tmp_path):
    bench(tmp_path, ["random", "surrogate"], trials=12)
    trials, searches = stored(tmp_path, "trial"), stored(tmp_path, "search")
    used = stored(tmp_path, "search", "trials.json")
    assert len(trials) == 6 < sum(map(len, used.values()))
    for key, search in searches.items():
        assert search["seconds"] == pytest.approx(sum(trials[trial]["seconds"] for trial in used[key]))
    rewards = {trial["reward"] for search in searches.values() for trial in search["result"]["trials"]}
    assert rewards == {math.exp(-trial["result"]["measures"]["loss"]) for trial in trials.values()}


def test_a_search_resumes_from_its_trials_and_cleaning_keeps_them(tmp_path):
    bench(tmp_path, scorer="training:images=64,rungs=2")
    before, (search,) = stored(tmp_path, "trial"), stored(tmp_path, "search").values()
    lengths = [
        spec["judge"]["settings"]["epoch_images"] for spec in stored(tmp_path, "trial", "spec.json").values()
    ]
    assert lengths.count(192) == 2 and set(lengths) == {64, 192}
    (tmp_path / "stages" / search["key"] / "result.json").unlink()
    rbnas("clean", tmp_path, "--yes")
    bench(tmp_path, scorer="training:images=64,rungs=2")
    assert stored(tmp_path, "trial") == before
    assert stored(tmp_path, "search")[search["key"]]["result"] == search["result"]


def test_a_trial_takes_the_fast_recipe_but_for_the_keys_that_were_written(tmp_path):
    bench(tmp_path, trials=1, lr=0.5)
    (judge,) = (spec["judge"] for spec in stored(tmp_path, "trial", "spec.json").values())
    assert (judge["settings"]["optimizer"], judge["settings"]["lr"]) == ("muon", 0.5)
    assert judge["defense"]["options"]["gce"] == 0.3


def test_a_score_that_is_no_number_fails_its_search_by_name(tmp_path):
    with pytest.warns(UserWarning, match="plugins.py:not_a_number.* not one finite number"):
        report = bench(tmp_path, scorer=f"{PLUGINS}:not_a_number")
    assert {record["status"] for record in report.records()} == {"failed"}


def test_a_scorer_that_tells_nothing_apart_is_warned_of(tmp_path):
    report = bench(tmp_path, scorer=f"{PLUGINS}:indifferent")
    assert "search-equal-rewards" in report.records()[0]["warnings"]


def test_a_network_that_diverges_loses_without_ending_the_search():
    class Fragile:
        decisions = {"scale": [1.0, 1e38]}  # noqa: RUF012

        def network(self, values):
            layer = torch.nn.Linear(64, 10)
            layer.weight.data *= values["scale"] * 3
            return torch.nn.Sequential(torch.nn.Flatten(), layer)

    keys = {"search.space": Fragile, "search.scorer": "training:images=64", "search.trials": 6}
    with pytest.warns(UserWarning, match="search-failed-trials"):
        found = rb.search(dataset="digits", eps=0.1, strategy="random", set=keys, progress=False)
    assert found.genotype.values == {"scale": 1.0}


def test_shared_weights_can_reward_the_adversarial_loss(tmp_path):
    small = {
        "space": "nodes",
        "cells": 1,
        "reductions": [],
        "channels": 4,
        "epoch_images": 64,
        "held_out": 32,
    }
    bench(tmp_path, scorer="shared-weights:objective=loss", check_steps=1, **small)
    (search,) = stored(tmp_path, "search").values()
    # An accuracy on 32 images would be a multiple of 1/32.
    assert all(0 < trial["reward"] < 0.2 and 32 * trial["reward"] % 1 for trial in search["result"]["trials"])


def test_several_trainings_follow_each_search_and_a_table_shows_their_loss(tmp_path):
    top = {"seeds_per_search": 2, "tables": {"t": {"show_loss": True}}}
    bench(tmp_path, seeds=4, top=top, scorer="parameters")
    losses = [record["result"]["held_out_loss"] for record in stored(tmp_path, "train").values()]
    assert (len(stored(tmp_path, "search")), len(losses)) == (2, 4)
    assert f"{sum(losses) / 4:.3f}" in (tmp_path / "report" / "t.md").read_text()


def test_trainings_of_one_find_are_no_further_evidence_about_a_strategy():
    low, high = 2**400 - 1, 2**500 - 1
    twice = Sample([low, low, high, high], 1000, searches="aabb")
    assert (
        twice.interval()
        == Sample([low, high], 1000).interval()
        != Sample([low, low, high, high], 1000).interval()
    )


def test_a_strategy_that_ignores_its_seed_is_stopped():
    def start():
        return start_strategy(resolve("strategies", "random"), DARTS.choices, 3, next(seeds))

    seeds = iter(range(9))
    with pytest.raises(PluginError, match="cannot be replayed"):
        Search(start, Judged(0, lambda *_: None)).run()


def test_an_unfinished_search_keeps_its_trials_through_a_merge_and_runs_while_they_do(tmp_path):
    bench(tmp_path / "a", scorer="parameters")
    (search,), trials = stored(tmp_path / "a", "search"), stored(tmp_path / "a", "trial")
    (tmp_path / "a/stages" / search / "result.json").unlink()
    rbnas("merge", tmp_path / "a", "--out", tmp_path / "b")
    rbnas("clean", tmp_path / "b", "--yes")
    assert stored(tmp_path / "b", "trial") == trials
    run = RunFolder(tmp_path / "b")
    with claim(run.stage(next(iter(trials)))):
        assert read_status(run).counts["running"] == 1


def test_a_change_to_a_file_that_a_space_reads_runs_its_search_again(tmp_path):
    width, source = tmp_path / "width.txt", PLUGINS.read_text()
    (tmp_path / "mine.py").write_text(source.replace("[4, 8, most]", f"[int(open({str(width)!r}).read())]"))
    for hidden in (5, 50):
        width.write_text(str(hidden))
        bench(tmp_path / "run", space=f"{tmp_path / 'mine.py'}:Widths", scorer="parameters", trials=1)
    searches = stored(tmp_path / "run", "search").values()
    assert {search["result"]["genotype"]["values"]["hidden"] for search in searches} == {5, 50}


@pytest.mark.slow
def test_a_table_pairs_held_out_losses_by_seed_and_counts_a_search_once(tmp_path):
    top = {"seeds_per_search": 2, "models": "lenet:width=0.25", "tables": {"t": {"show_loss": True}}}
    bench(tmp_path, seeds=6, top=top, scorer="parameters")
    (table,) = json.loads((tmp_path / "report" / "results.json").read_text())["tables"]
    losses = sorted(
        (row["held_out_loss"] for row in table["measured"][0]["rows"]), key=lambda loss: loss["mean"]
    )
    lower, higher = (np.reshape([loss["by_seed"][str(seed)] for seed in range(6)], (3, 2)) for loss in losses)
    low, high = ttest_rel(higher.mean(1), lower.mean(1)).confidence_interval()
    assert f"({low:.3f} to {high:.3f}" in (tmp_path / "report" / "t.md").read_text()


@pytest.mark.parametrize(
    ("keys", "words"),
    [({"test_eps": 0.2}, "beside accuracies at"), ({"train": {"check_steps": 2}}, "one train.held_out")],
)
def test_losses_under_unlike_attacks_share_no_table(tmp_path, keys, words):
    top = {"tables": {"t": {"show_loss": True, "rows": {"a": {"label": "a"}, "b": keys}}}}
    with pytest.raises(rb.InputError, match=words):
        bench(tmp_path, top=top, scorer="parameters")


def test_an_epoch_that_was_not_kept_does_not_show_the_kept_ones_loss(tmp_path, monkeypatch):
    falling = count(1)
    monkeypatch.setattr(
        HeldOutCheck, "measures", lambda *_, **__: Measures(clean=1, robust=1 / next(falling), loss=1)
    )
    monkeypatch.setattr(Answers, "is_at_chance", False)
    train = {"epochs": 2, "epoch_images": 64, "held_out": 32, "check_steps": 1, "keep": "best"}
    top = {"models": "lenet:width=0.25", "judge_epochs": ["best", "last"], "train": train}
    grid = {"dataset": "digits", "eps": 0.1, "test_images": 20, "ranking_attack": "fgsm"} | top
    rb.bench(grid, out=tmp_path, workers=1, progress=False)
    ((kept,), (other,)) = (stored(tmp_path, kind).values() for kind in ("train", "epoch"))
    assert kept["result"]["held_out_loss"] > 0
    assert other["result"]["kept_epoch"] != kept["result"]["kept_epoch"]
    assert other["result"].get("held_out_loss") is None


def test_a_strategys_work_grows_in_step_with_its_trials(monkeypatch):
    asks, ask = count(), CheckedStrategy.ask
    monkeypatch.setattr(CheckedStrategy, "ask", lambda strategy: (next(asks), ask(strategy))[1])
    keys = {"search.space": "darts:nodes=1", "search.scorer": "parameters", "search.trials": 40}
    keys |= {"search.cells": 3, "search.channels": 2}
    rb.search(
        dataset="digits", eps=0.1, strategy="evolution:population=3,tournament=2", set=keys, progress=False
    )
    assert next(asks) <= 15 * 40


def test_a_scorer_in_a_users_file_gets_the_networks_that_the_built_in_one_trains(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import robustbench_nas as rb\n"
        "class Accuracy(rb.TrainingScorer):\n"
        "    def __call__(self, model, x, y, threat, generator):\n"
        "        return (model(x).argmax(1) == y).float().mean()\n"
    )
    results = []
    for scorer in ("training:images=256", f"{tmp_path / 'mine.py'}:Accuracy:images=256"):
        bench(out := tmp_path / str(len(results)), scorer=scorer, trials=2, lr=0.05)
        results.append(
            [json.loads(file.read_text())["result"] for file in out.glob("stages/trial-*/result.json")]
        )
    ours, theirs = (sorted(found, key=lambda result: result["measures"]["loss"]) for found in results)
    assert [trial["measures"] for trial in theirs] == [trial["measures"] for trial in ours] != []
    assert [trial["score"] for trial in theirs] == pytest.approx(
        [trial["measures"]["clean"] for trial in ours]
    )
