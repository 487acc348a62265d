"""`rbnas evaluate --out` and `rbnas compare-attacks`, on linear models whose truth is known."""

import csv
import json
import random
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import robustbench_nas as rb
from robustbench_nas.evaluation import batching, trial
from robustbench_nas.training.loop.checkpoints import Checkpoints
from tests.attacks.linear import linear_problem, true_distances
from tests.command import rbnas

NET = """
import torch
from torch import nn

def build():
    return nn.Sequential(nn.Flatten(), nn.Linear(36, 3))

class Noisy(nn.Sequential):
    def forward(self, x):
        return super().forward(x + 0.1 * torch.randn_like(x))

def noisy():
    return Noisy(*build())
"""


@pytest.fixture
def problem(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, x, y = linear_problem(3, count=40)
    x = (255 * x).round() / 255
    y = model(x).argmax(1)
    Path("net.py").write_text(NET)
    torch.save(model.state_dict(), "a.pth")
    torch.save({"1.weight": model[1].weight, "1.bias": model[1].bias + torch.tensor([1, 0, 0])}, "b.pth")
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    return model, x, y


def evaluate(*flags, command="evaluate", model="net.py:build", workers=("--workers", 1)):
    return rbnas(command, model, "--dataset", "data.npz", "--weights", "a.pth", *workers, *flags)


def details(name, folder="run"):
    with Path(folder, "report", "details", f"{name}.csv").open(encoding="utf-8") as file:
        return {(line["row"], line["column"]): float(line["mean"]) for line in csv.DictReader(file)}


@pytest.mark.slow
def test_a_stored_evaluation_is_the_direct_one_and_is_not_computed_twice(problem):
    flags = ("--eps", 0.04, "--attack", "pgd", "--target", "random", "--json")
    direct = json.loads(evaluate(*flags, "--save-images", "direct", workers=()).out)
    first, second = (evaluate(*flags, "--out", "run", "--save-images", "stored") for _ in range(2))
    stored = json.loads(first.out)
    assert {key: stored[key] for key in direct if key != "model"} == {
        k: v for k, v in direct.items() if k != "model"
    }
    assert 0 < stored["success_rate"]["pgd"] < 1
    assert "0 computed" in second.err
    assert second.out == first.out
    assert np.array_equal(
        *(np.load(f"{folder}/adversarial.npz")["images"] for folder in ("direct", "stored"))
    )
    assert f"{100 * direct['robust_accuracy']:.1f}" in rbnas("leaderboard", "run").out


@pytest.mark.figures
@pytest.mark.slow
def test_checkpoints_budgets_and_norms_go_in_one_command(problem):
    model, x, y = problem
    flags = ("--weights", "b.pth", "--label", "A", "--label", "B", "--eps", 0.04, "--eps", "l1:0.6")
    result = evaluate(*flags, "--distances", "--out", "run", "--json")
    assert [(one["model"], one["norm"]) for one in json.loads(result.out)["evaluations"]] == [
        (name, norm) for norm in ("linf", "l1") for name in "AB"
    ]
    linf, l1 = (true_distances(model, x, y, norm) for norm in ("linf", "l1"))
    assert details("norms")["A", "All norms"] == pytest.approx(
        float(((linf > 0.04) & (l1 > 0.6)).double().mean())
    )
    assert details("distances")["A", "Median distance"] == pytest.approx(float(l1.quantile(0.5)), rel=0.02)
    assert details("classes")["A", "1"] == pytest.approx(float((l1 > 0.6)[y == 1].double().mean()))
    tables = {table.name: table for table in rb.load_report("run").details}
    curve, confusion = tables["distances"].rows[0].curve, torch.tensor(tables["classes"].rows[0].confusion)
    assert curve.checks == ((0.04, float((linf > 0.04).double().mean())),)
    assert curve.y[np.searchsorted(curve.x, 0.04) - 1] == pytest.approx(curve.checks[0][1])
    assert (confusion.sum(1).tolist(), int(confusion.trace())) == (
        y.bincount().tolist(),
        int((linf > 0.04).sum()),
    )
    assert {"distances-1.svg", "classes-2.pdf"} <= {
        file.name for file in Path("run/report/figures").iterdir()
    }


def test_commands_add_up_but_changed_weights_leave_the_report(problem):
    def rows():
        return {
            (r["network"], r["eps"], r["attack"])
            for r in rb.load_report("run").records()
            if "c" not in r["attack"]
        }

    evaluate("--eps", 0.04, "--attack", "fgsm", "--label", "A", "--out", "run")
    evaluate("--eps", 0.04, "--eps", 0.02, "--attack", "bim", "--label", "A", "--out", "run")
    assert rows() >= {("A", 0.04, "fgsm"), ("A", 0.04, "bim"), ("A", 0.02, "bim")}
    Path("b.pth").replace("a.pth")
    evaluate("--eps", 0.04, "--attack", "bim", "--label", "A", "--out", "run")
    assert rows() == {("A", 0.04, "bim")}


def test_a_row_keeps_its_strongest_attack_whatever_later_commands_do(problem):
    Path("mine.py").write_text(ATTACKS)
    strong = json.loads(evaluate("--eps", 0.06, "--out", "run", "--json").out)["robust_accuracy"]
    assert evaluate("--eps", 0.06, "--attack", "mine.py:outside", "--out", "run").code == 1
    weak = ("--eps", 0.06, "--attack", "mine.py:three_looks")
    assert "distances-win" in evaluate(*weak, "--distances", "--out", "other").out
    evaluate(*weak, "--seed", 1, "--limit", 1000, "--out", "run")
    (row,) = rb.load_report("run").leaderboard[0].rows
    assert (row.worst_case.mean, row.attacks) == (strong, ("cascade", "mine.py:three_looks"))


def test_folders_with_other_attacks_on_one_checkpoint_merge(problem):
    for attack in ("fgsm", "bim"):
        evaluate("--eps", 0.06, "--attack", attack, "--out", attack)
    assert rbnas("merge", "fgsm", "bim", "--out", "both").code == 0
    assert set(rb.load_report("both").leaderboard[0].rows[0].attacks) == {"fgsm", "bim"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--weights", "a.pth"], "each of the 2 models once"),
        (["--weights", "b.pth", "--label", "A"], "another to each"),
        (["--eps", "0.2", "--save-images", "x"], "one model at one eps"),
        (["--eps", "l7:1"], "Unknown norm"),
        (["--target", "7"], "from 0 to 2"),
        (["--target", "least"], "a target is"),
        (["--corruptions", "missing"], "no folder"),
        (["--corruptions", "."], "holds no corruptions"),
        (["--attack", "learned"], "holds no attacker"),
        (["--out", "a.pth"], "a file is in the way"),
    ],
)
def test_bad_requests_are_refused(problem, flags, message):
    result = evaluate("--eps", 0.1, *flags)
    assert (result.code, message in result.err) == (2, True), result.err


def corrupted(x, severity):
    return (255 * (x + 0.15 * severity * torch.linspace(-1, 1, 6)).clamp(0, 1)).round().byte()[:, 0].numpy()


@pytest.mark.parametrize("layout", ["arrays", "folders"])
def test_corruptions_by_kind_and_severity_with_a_mean_that_leaves_the_extra_kinds_out(problem, layout):
    model, x, y = problem
    kinds = {"fog": range(1, 6), "snow": [0] * 5, "spatter": [9] * 5}
    Path("c").mkdir()
    np.save("c/labels.npy", y.repeat(5).byte().numpy())
    for kind, levels in kinds.items():
        sets = [corrupted(x, level) for level in levels]
        if layout == "arrays":
            np.save(f"c/{kind}.npy", np.concatenate(sets))
            continue
        for severity, images in enumerate(sets, 1):
            for index, image in enumerate(images):
                (folder := Path(f"c/weather/{kind}/{severity}/{y[index]}")).mkdir(parents=True, exist_ok=True)
                Image.fromarray(image).save(folder / f"{index}.png")
    assert evaluate("--eps", 0, "--attack", "fgsm", "--corruptions", "c", "--out", "run").code == 0
    fog = [
        float((model(torch.tensor(corrupted(x, s)) / 255).argmax(1) == y).double().mean())
        for s in range(1, 6)
    ]
    found = details("corruptions")
    assert [found["fog", str(severity)] for severity in range(1, 6)] == pytest.approx(fog)
    assert found["Mean of 2 kinds", "Mean"] == pytest.approx((np.mean(fog) + 1) / 2)
    assert found["spatter (extra)", "Mean"] < 1


ATTACKS = """
import torch

def three_looks(model, x, y, threat, generator):
    for _ in range(3):
        model(x)
    return x

def outside(model, x, y, threat, generator):
    return x + 1
"""


def means(row):
    return {title: value["mean"] for title, value in row["values"].items()}


@pytest.mark.figures
def test_compare_attacks_counts_passes_shares_and_lone_successes(problem):
    model, x, y = problem
    Path("mine.py").write_text(ATTACKS)
    attacks = [f"--attack={name}" for name in ("mine.py:three_looks", "fgsm", "cascade")]
    result = evaluate("--eps", 0.06, *attacks, "--out", "run", "--json", command="compare-attacks")
    looks, fgsm, cascade = json.loads(result.out)["rows"]
    breakable = true_distances(model, x, y, "linf") < 0.06
    by_fgsm = ~rb.evaluate(model, x, y, eps=0.06, attacks="fgsm").robust
    assert list(means(looks).values()) == [0, 0, 0, 3, 0]
    broken = int(by_fgsm.sum())
    assert list(means(fgsm).values()) == [broken, broken / int(breakable.sum()), 0, 1, 1]
    assert fgsm["curve"]["x"] == [2, 2]
    assert means(cascade)["Share of the best"] == 1
    assert cascade["only_images"] == (breakable & ~by_fgsm).nonzero()[:, 0].tolist()
    assert Path("run/report/figures/attacks-1.svg").exists()


def per_image_results(folder):
    files = sorted(Path(folder).glob("stages/*/per-image.npz"))
    return {
        file.parent.name: {name: values.tolist() for name, values in np.load(file).items()} for file in files
    }


def test_a_stopped_evaluation_of_a_random_model_goes_on_from_its_last_pool(problem, monkeypatch):
    monkeypatch.setattr(batching, "_POOL_IMAGES", 10)
    monkeypatch.setattr(Checkpoints, "due", lambda _: True)
    run, calls = trial.Trial.run, []

    def stops_once(self, pool):
        calls.append(len(pool.x))
        if len(calls) == 7:
            raise RuntimeError("stopped")
        return run(self, pool)

    monkeypatch.setattr(trial.Trial, "run", stops_once)
    flags = ("--eps", 0.03, "--attack", "pgd:steps=2", "--out")
    codes = [evaluate(*flags, out, model="net.py:noisy").code for out in ("whole", "stopped", "stopped")]
    assert (codes, len(calls)) == ([0, 1, 0], 9)
    assert per_image_results("stopped") == per_image_results("whole")


@pytest.mark.slow
def test_an_evaluation_killed_at_random_moments_resumes_to_the_same_bits(problem):
    _, x, y = linear_problem(3, count=5000)
    np.savez("data.npz", x=x.numpy(), y=y.numpy())
    command = [sys.executable, "-m", "robustbench_nas", "evaluate", "net.py:noisy", "--weights=a.pth"]
    command += ["--dataset=data.npz", "--eps=0.03", "--attack=pgd:steps=100", "--distances", "--workers=1"]
    subprocess.run([*command, "--out=whole"], check=True, capture_output=True)
    # Kills fall within a pool of 1,000 images, however long that takes on this machine.
    records = Path("whole").glob("stages/*/result.json")
    pool = max(json.loads(file.read_text())["seconds"] for file in records) / 5
    draw, kills = random.Random(0), 0
    for _ in range(3):
        started = time.time()
        with subprocess.Popen([*command, "--out=killed"], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not any(
                file.stat().st_mtime > started for file in Path("killed").glob("stages/*/checkpoint.pt")
            ):
                time.sleep(0.05)
            time.sleep(draw.uniform(0, pool))
            kills += process.poll() is None
            process.kill()
    subprocess.run([*command, "--out=killed"], check=True, capture_output=True)
    assert kills >= 2
    assert per_image_results("killed") == per_image_results("whole")
