"""Threats as plugins: who serves which, a user's own, and the ranking over several."""

import csv
import json
import runpy
import shutil
from pathlib import Path

import pytest
import torch

import robustbench_nas as rb
from tests.command import rbnas
from tests.threats.test_sparse import linear_problem

EXAMPLE = Path(__file__).parents[2] / "registry/example_plugin/spatial.py"
QUICK = {"epochs": 1, "epoch_images": 256, "held_out": 0}
GRID = {"dataset": "digits", "test_images": 30, "models": ["lenet:width=0.1"], "train": QUICK}
BRIGHTER = """
import robustbench_nas as rb
SCALE = float(open("scale.txt").read())
class Brighter(rb.Threat):
    samples = 3
    def sample(self, x, eps, generator): return self.project(x, x, eps)
    def project(self, x_adv, x, eps): return (x + SCALE * eps).clamp(0, 1)
"""


def test_the_example_finds_what_trying_every_pose_finds():
    example, (model, x, y) = runpy.run_path(EXAMPLE), linear_problem(20)
    threat = example["Spatial"](shift=0)
    moved = (example["posed"](x, pose.expand(len(x), 3), 12) for pose in threat.poses)
    exact = torch.stack([model(one).argmax(1) == y for one in moved]).all(0)
    result = rb.evaluate(model, x, y, norm=f"{EXAMPLE}:Spatial:shift=0", eps=12, attacks="cascade:effort=0.1")
    assert result.robust.tolist() == exact.tolist() and 0 < exact.sum() < 20
    assert not result.warnings
    assert len(EXAMPLE.read_text().splitlines()) < 50


def test_a_users_threat_is_attacked_at_eps_0_too():
    result = rb.evaluate(*linear_problem(10), norm=f"{EXAMPLE}:Spatial", eps=0, attacks="cascade:effort=0.02")
    assert result.robust_accuracy < 0.5


def test_a_row_that_is_unreliable_under_one_threat_has_no_joint_rank(tmp_path):
    (model, x, y), budgets = linear_problem(), {"linf": 0.02, "l0": 1}
    for label in "ab":
        model[1].bias[0] += 0.1
        rb.evaluate(model, x, y, eps=budgets, attacks="pgd:steps=2,step=0.02", out=tmp_path, label=label)
    rb.evaluate(model, x, y, eps=0.1, norm="l1", attacks="fgsm", out=tmp_path, label="b")
    (joint,) = rb.load_report(tmp_path).joint_leaderboard
    assert [(row.rank_range, row.unreliable) for row in joint.rows] == [(None, ("short-reach",))] * 2


def test_a_users_attack_is_held_to_the_threat():
    def corner(model, x, y, threat, generator):
        x[..., :3, :3] = 1
        return x

    problem = linear_problem()
    assert rb.evaluate(*problem, norm="patch", eps=3, attacks=corner).robust_accuracy < 1
    with pytest.raises(Exception, match="outside the threat model"):
        rb.evaluate(*problem, norm="patch", eps=2, attacks=corner)
    corner.threats = ["patch", rb.Threat]
    with pytest.raises(rb.InputError, match="corner works in patch, Threat, but not in l0"):
        rb.evaluate(*problem, norm="l0", eps=9, attacks=corner)


@pytest.mark.parametrize(
    "keys",
    [
        *({"attacks": [name]} for name in ("fgsm", "apgd-ce", "autoattack", "torchattacks:PGD")),
        *({"defenses": [name]} for name in ("fgsm-rs", "trades", "ibp", "rnn-adv")),
        {"strategies": ["random"]},
        {"certify": True},
        {"distances": True},
    ],
)
def test_any_other_pairing_is_refused_before_work_starts(tmp_path, keys):
    with pytest.raises(rb.InputError, match="works in linf, l2, l1, but not in patch"):
        rb.bench(GRID | {"norm": "patch", "eps": 2} | keys, out=tmp_path / "run", workers=1)
    assert not (tmp_path / "run").exists()


def test_the_python_calls_refuse_too():
    problem = linear_problem()
    for call in (
        lambda: rb.certify(*problem, norm="l0", eps=1),
        lambda: rb.distances(*problem, norm="l0"),
        lambda: rb.evaluate(*problem, norm="l0", eps=1, certify=True),
        lambda: rb.create_attack("mi-fgsm", norm="l0", eps=1),
    ):
        with pytest.raises(rb.InputError, match="but not in l0"):
            call()
    with pytest.raises(rb.InputError, match="subclass of"):
        rb.evaluate(*problem, norm=object, eps=1)


def test_a_threat_in_a_file_trains_is_named_and_is_reused_while_it_does_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(BRIGHTER)
    Path("scale.txt").write_text("1")
    Path("grid.toml").write_text(
        'dataset = "digits"\ntest_images = 30\nmodels = ["lenet:width=0.1"]\nnorm = "mine.py:Brighter"\n'
        'eps = 0.3\ndefenses = ["pgd:steps=1"]\nranking_attack = "pgd:steps=1"\n'
        "train = {epochs = 1, epoch_images = 256, held_out = 0}"
    )
    command = ("bench", "--grid=grid.toml", "--out=run", "--workers=1")
    assert "mine.py:Brighter eps 0.3" in rbnas(*command).out
    assert "0 computed, 3 reused" in rbnas(*command).err
    Path("scale.txt").write_text("-1")
    assert "3 computed, 0 reused" in rbnas(*command).err
    Path("mine.py").unlink()
    assert "mine.py:Brighter eps 0.3" in rbnas("leaderboard", "run").out


def test_a_threat_may_be_an_object_in_a_stored_evaluation(tmp_path):
    threat, problem = runpy.run_path(shutil.copy(EXAMPLE, tmp_path))["Spatial"](shift=1), linear_problem(10)
    keys = {"norm": threat, "eps": 10, "attacks": "square:queries=5"}
    stored = rb.evaluate(*problem, out=tmp_path / "run", **keys)
    assert torch.equal(stored.robust, rb.evaluate(*problem, **keys).robust)


def test_the_leaderboard_ranks_by_the_worst_case_over_threats(tmp_path):
    (model, x, y), (other, _, _), results = linear_problem(), linear_problem(), {}
    other[1].weight.lerp_(model[1].weight, 0.8)
    for label, one in (("a", model), ("b", other)):
        budgets = {"linf": 0.04, "patch": 2}
        results[label] = rb.evaluate(one, x, y, eps=budgets, attacks="pgd", out=tmp_path, label=label)
    (joint,) = json.loads(rbnas("leaderboard", tmp_path, "--json").out)["joint_leaderboard"]
    found = {row["network"]: row["worst_case"]["mean"] for row in joint["rows"]}
    assert found == pytest.approx({label: result.robust_accuracy for label, result in results.items()})
    assert list(found.values()) == sorted(found.values(), reverse=True) and min(found.values()) > 0
    assert "linf eps 0.04 and patch eps 2" in rbnas("leaderboard", tmp_path).out
    lines = csv.DictReader((tmp_path / "report/leaderboard.csv").read_text().splitlines())
    assert [line["norm"] for line in lines].count("linf") == 2
