import json
from itertools import combinations, permutations
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from robustbench_nas.reporting.audit import statistics
from robustbench_nas.reporting.audit.findings import Scores, audit
from robustbench_nas.store.samples import read_sample
from tests.command import rbnas

PLUGINS = Path(__file__).with_name("plugins.py")
STORED = Path(__file__).parents[1] / "formats" / "v1" / "sample.json"
DATA = ["--dataset=digits", "--eps=0.1", "--workers=1"]
QUICK = ["--defense=fgsm-rs", "--networks=5", "--held-out=40", "--set=train.epochs=1"]
QUICK += ["--set=train.epoch_images=96", "--set=train.held_out=0"]


def test_tau_is_the_share_of_agreeing_pairs_less_that_of_the_others():
    assert statistics.rank_correlation([1, 2, 3, 5, 4], [10, 20, 30, 40, 50]) == pytest.approx((9 - 1) / 10)
    assert statistics.rank_correlation([1, 1, 1], [1, 2, 3]) is None


@pytest.mark.parametrize("pearson", [0, 0.7])
def test_the_interval_covers_the_true_tau_about_as_often_as_it_says(pearson):
    rng, true_tau, covered = np.random.default_rng(0), 2 / np.pi * np.arcsin(pearson), []
    for _ in range(400):
        scores, truth = rng.multivariate_normal([0, 0], [[1, pearson], [pearson, 1]], 30).T
        low, high = statistics.correlation_interval(statistics.rank_correlation(scores, truth), 30)
        covered.append(low <= true_tau <= high)
    assert 0.92 <= fmean(covered) <= 0.99


@pytest.mark.parametrize("noise", [0.3, 1, 2])
def test_the_ceiling_is_what_the_true_merit_scores(noise):
    rng = np.random.default_rng(0)
    merit = rng.normal(size=20_000)
    outcomes = merit[:, None] + noise * rng.normal(size=(20_000, 2)) + [0, 5]
    reached = statistics.rank_correlation(merit, outcomes.mean(1))
    assert statistics.noise_ceiling(outcomes.tolist()) == pytest.approx(reached, abs=0.02)


def test_one_far_worse_network_hardly_lifts_the_ceiling():
    rng = np.random.default_rng(0)
    outcomes = (rng.normal(size=(100, 1)) + rng.normal(size=(100, 2))).tolist()
    without = statistics.noise_ceiling(outcomes)
    assert statistics.noise_ceiling([*outcomes, [-500, -500]]) == pytest.approx(without, abs=0.03)


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(-9, 9)), min_size=3, max_size=5), st.integers(1, 3))
def test_regret_is_the_mean_over_every_way_to_break_ties(pairs, picks):
    scores, truth = zip(*pairs, strict=True)
    orders = (sorted(order, key=lambda pair: -pair[0]) for order in permutations(pairs))
    expected = fmean(max(truth) - max(merit for _, merit in order[:picks]) for order in orders)
    assert statistics.regret(scores, truth, picks) == pytest.approx(expected)


def test_each_kind_of_scorer_gets_its_verdict():
    sample = read_sample(STORED)
    one, hardware = sample.networks[0], sample.hardware
    seeds = [(one.seeds[0].model_copy(update={"loss": float(loss)}),) * 2 for loss in range(30)]
    networks = tuple(one.model_copy(update={"seeds": pair, "seconds": 9.0}) for pair in [*seeds, (None,)])
    good = [-float(loss) for loss in range(31)]
    rough = [value + 9 * (index % 3) for index, value in enumerate(good)]
    scored = {
        "exact": Scores(good, 1, hardware, True),
        "slow": Scores(good, 4, hardware, False),
        "backwards": Scores(good[::-1], 1, hardware, False),
        "flat": Scores([0] * 31, 1, ("another machine",), False),
        "noise": Scores([index % 2 for index in range(31)], 1, hardware, False),
        "copy": Scores(rough, 1, hardware, False),
        "parameters": Scores(rough, 0, hardware, False),
    }
    found = audit(sample.model_copy(update={"networks": networks}), scored, "loss", "")
    assert [row.verdict for row in found.scorers[:-1]] == [
        "ranks well; supports halving",
        "ranks well, but is costly",
        "prefers worse networks",
        "tells no networks apart",
        "no signal shown",
        "no better than counting parameters",
    ]
    assert (found.diverged, found.ceiling, found.random_regret) == (1, 1, 14.5)
    assert [row.cost_share for row in found.scorers[:4]] == [1 / 9, 4 / 9, 1 / 9, None]
    assert "exact leads" in found.verdict


def with_losses(losses):
    sample = read_sample(STORED)
    one = sample.networks[0]
    seeds = [(one.seeds[0].model_copy(update={"loss": float(loss)}),) for loss in losses]
    networks = tuple(one.model_copy(update={"seeds": seed}) for seed in seeds)
    return sample.model_copy(update={"networks": networks})


def test_halving_needs_a_top_third_that_beats_a_random_third():
    sample, misses_the_top = with_losses(range(30)), [-15, -15, -15, *range(-3, -30, -1)]
    found = audit(sample, {"any": Scores(misses_the_top, 0, sample.hardware, True)}, "loss", "")
    assert found.random_regret_of_third == pytest.approx(31 / 11 - 1)
    assert found.scorers[0].verdict == "ranks well"


def test_networks_that_end_alike_are_not_blamed_on_the_scorer():
    sample = with_losses([2] * 6)
    found = audit(sample, {"any": Scores(range(6), 0, sample.hardware, False)}, "loss", "")
    assert "ended alike" in found.verdict and found.scorers[0].verdict == "nothing to rank"


@pytest.mark.slow
def test_a_sample_outlives_a_version_of_residual_and_diverged_trials_are_named(tmp_path):
    flags = ["--space=residual:max_multiply_adds=5e4,max_blocks=1", "--scorer=parameters", "--seeds=1"]
    rbnas("audit-search", *flags, *DATA, *QUICK, "--out", tmp_path)
    sample = json.loads((tmp_path / "audit/sample.json").read_text())
    for trained in sample["networks"]:
        trained["network"]["genotype"]["space"]["version"] = "1"
    (tmp_path / "old.json").write_text(json.dumps(sample))
    flags = ["--scorer=training:images=256", "--set=search.lr=1e30", "--workers=1", "--json"]
    done = rbnas("audit-search", "--sample", tmp_path / "old.json", *flags, "--out", tmp_path / "b")
    assert "training:images=256 warned of search-failed-trials." in json.loads(done.out)["warnings"]


def test_a_runaway_loss_counts_as_the_next_worst():
    sample = with_losses([1, 2, 3, 4, 5, 1e7])
    found = audit(sample, {"any": Scores(range(6), 1, sample.hardware, False)}, "loss", "")
    assert found.truth == (1, 2, 3, 4, 5, 5)
    assert found.random_regret == pytest.approx(20 / 6 - 1)
    assert "counts as the next worst: 1." in found.warnings[0]


@pytest.mark.slow
def test_an_audit_writes_its_files_and_a_later_one_reuses_the_sample_without_training(tmp_path):
    space = f"--space={PLUGINS}:Widths"
    flags = [*DATA, *QUICK, "--set=search.epoch_images=64", "--json"]
    first = json.loads(rbnas("audit-search", space, *flags, "--out", tmp_path / "a").out)
    assert [row["scorer"] for row in first["scorers"]] == ["training", "parameters", "multiply-adds"]
    assert "tau" in (tmp_path / "a/audit/scores.svg").read_text()
    assert all(a != b for a, b in combinations(first["truth"], 2))

    reuse = ["audit-search", space, "--sample", tmp_path / "a/audit/sample.json", "--out", tmp_path / "b"]
    second = json.loads(rbnas(*reuse, f"--scorer={PLUGINS}:wide", "--workers=1", "--json").out)
    assert second["truth"] == first["truth"]
    assert second["scorers"][0]["tau"] == second["scorers"][1]["tau"] == first["scorers"][1]["tau"]
    assert not list(tmp_path.glob("b/stages/*/curves.csv"))
    for flag, words in [("--eps=0.2", "was trained at"), ("--seeds=3", "trained already")]:
        assert words in rbnas(*reuse, flag).err


def test_a_stored_sample_of_the_papers_cells_is_scored_by_shared_weights(tmp_path):
    keys = ["cells=1", "reductions=[]", "nodes=2", "channels=4", "trials=3", "epoch_images=64", "held_out=40"]
    command = ["audit-search", "--sample", STORED, "--workers=1", "--out", tmp_path]
    assert "keys of [search]" in " ".join(rbnas(*command).err.split())
    done = rbnas(*command, *(f"--set=search.{key}" for key in keys))
    assert done.code == 0, done.err
    shared = json.loads((tmp_path / "audit/audit.json").read_text())["scorers"][0]
    assert shared["scorer"] == "shared-weights"
    assert len(shared["scores"]) == 5 and all(0 <= reward <= 1 for reward in shared["scores"])


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--space", f"{PLUGINS}:Widths", "--networks=7", *DATA], "Only 6 different networks"),
        (["--held-out=1000", *DATA], "at most half"),
        (["--sample", PLUGINS], "not the sample.json"),
        (["--scorer=naswat", *DATA], "Did you mean 'naswot'"),
        (["--eps=0.1"], "a dataset"),
    ],
)
def test_an_audit_that_cannot_work_is_refused(flags, words, tmp_path):
    done = rbnas("audit-search", *flags, "--out", tmp_path)
    assert done.code == 2
    assert words in done.err


@pytest.mark.parametrize("flag", ["--set=search.lr=0.5", "--set=search.trials=7"])
def test_a_key_that_none_of_the_scorers_uses_is_refused(flag, tmp_path):
    command = ["audit-search", "--space=nodes", "--scorer=naswot", *DATA, flag, "--out", tmp_path]
    assert "no effect" in rbnas(*command).err


@pytest.mark.parametrize("key", ["space", "dataset"])
def test_a_sample_cannot_run_a_file(key, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("marker.py").write_text("open('touched', 'w')")
    Path("s.json").write_text(json.dumps(json.loads(STORED.read_text()) | {key: "marker.py:make"}))
    assert f"Name it with --{key}" in rbnas("audit-search", "--sample=s.json").err
    assert not Path("touched").exists()


def test_a_cost_on_other_hardware_is_not_taken_for_a_low_one():
    sample = read_sample(STORED)
    exact = [-fmean(seed.loss for seed in trained.seeds) for trained in sample.networks]
    found = audit(sample, {"slow": Scores(exact, 1e4, ("another machine",), False)}, "loss", "")
    assert "not compared" in found.verdict and "not compared" in found.scorers[0].verdict
