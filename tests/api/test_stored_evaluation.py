"""`rb.evaluate(out=...)` gives what it gives in memory, and computes it once."""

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


def test_calls_add_up_and_labels_may_lack_the_last_class(tmp_path):
    model, images, labels = linear_problem(3, count=30)
    for label in ("first", "second"):
        model = torch.nn.Sequential(model)
        rb.evaluate(
            model, images[labels < 2], labels[labels < 2], eps=0.02, attacks="fgsm", out=tmp_path, label=label
        )
    assert {row.network for row in rb.load_report(tmp_path).leaderboard[0].rows} == {"first", "second"}
