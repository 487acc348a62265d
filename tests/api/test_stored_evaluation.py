"""`rb.evaluate(out=...)` gives what it gives in memory, and computes it once."""

import numpy as np
import pytest
import torch

import robustbench_nas as rb
from tests.attacks.linear import linear_problem

SAME = (
    "robust_accuracy",
    "attack_accuracy",
    "broken_by",
    "per_class",
    "success_rate",
    "interval",
    "warnings",
)


@pytest.mark.parametrize(
    "keywords",
    [
        {"eps": 0.02},
        {"eps": {"linf": 0.02, "l2": 0.1}},
        {"eps": 0.02, "targets": [0, 1, 2] * 10, "mean": 0.01, "std": 0.9},
    ],
)
def test_it_equals_the_one_in_memory_and_resumes(tmp_path, keywords):
    problem, keywords = linear_problem(3, count=30), keywords | {"attacks": ["pgd"], "keep_images": True}
    plain, stored = rb.evaluate(*problem, **keywords), rb.evaluate(*problem, **keywords, out=tmp_path)
    assert 0 < plain.robust_accuracy < 1
    assert [getattr(stored, name) for name in SAME] == [getattr(plain, name) for name in SAME]
    assert torch.equal(stored.predictions, plain.predictions)
    assert torch.equal(stored.adversarial[~plain.robust], plain.adversarial[~plain.robust])
    written = {file: file.stat().st_mtime_ns for file in tmp_path.glob("stages/*/result.json")}
    assert rb.evaluate(*problem, **keywords, out=tmp_path).robust_accuracy == plain.robust_accuracy
    assert written == {file: file.stat().st_mtime_ns for file in tmp_path.glob("stages/*/result.json")}


class FlatInPart(torch.nn.Sequential):
    """Its gradient is zero for about half of the images, and not for the first few."""

    def forward(self, x):
        return super().forward(torch.where(x[:, :1, :1, :1] > 0.5, x.detach(), x))


@pytest.mark.parametrize(("wrap", "codes"), [(torch.nn.Sequential, []), (FlatInPart, ["zero-gradients"])])
def test_both_attack_the_same_images_and_give_the_same_warnings(tmp_path, wrap, codes):
    def fgsm(model, x, y, threat, generator):
        with (tmp_path / "attacked").open("a") as file:
            print(len(x), file=file)
        return x

    model, x, _ = linear_problem(3, count=30)
    x = x[x[:, 0, 0, 0].argsort()]
    keywords = {"eps": 0.001, "attacks": ["fgsm", fgsm], "certify": not codes, "see_through": False}
    plain, stored = (
        rb.evaluate(wrap(*model), x, model(x).argmax(1), **keywords, out=out)
        for out in (None, tmp_path / "run")
    )
    in_memory, *_replays, in_a_stage = (tmp_path / "attacked").read_text().split()
    assert in_memory == in_a_stage == "30"
    assert list(plain.attack_accuracy) == ["fgsm", "fgsm_2"]
    assert [warning.code for warning in plain.warnings if warning.code == "zero-gradients"] == codes
    assert [getattr(stored, name) for name in SAME] == [getattr(plain, name) for name in SAME]


def test_a_later_call_reads_changed_images_again(tmp_path):
    model, x, y = linear_problem(3, count=30)
    grid = {
        "dataset": tmp_path / "data.npz",
        "eps": 0,
        "models": [model],
        "pretrained": True,
        "ranking_attack": "",
    }
    for labels, accuracy in ((y, 1), ((y + 1) % 3, 0)):
        np.savez(grid["dataset"], x=x.numpy(), y=labels.numpy())
        report = rb.bench(grid, out=tmp_path / "run", progress=False)
        assert report.leaderboard[0].rows[0].clean.mean == accuracy


def test_calls_add_up_and_labels_may_lack_the_last_class(tmp_path):
    model, images, labels = linear_problem(3, count=30)
    for label in ("first", "second"):
        model = torch.nn.Sequential(model)
        rb.evaluate(
            model, images[labels < 2], labels[labels < 2], eps=0.02, attacks="fgsm", out=tmp_path, label=label
        )
    assert {row.network for row in rb.load_report(tmp_path).leaderboard[0].rows} == {"first", "second"}
