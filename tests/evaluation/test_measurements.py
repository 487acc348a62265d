"""A measurement in one file of a user's runs everywhere, is stored, and shows in the report."""

import json
from functools import partial

import pytest
import torch

import robustbench_nas as rb
from robustbench_nas.core.errors import PluginError
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from tests.attacks.linear import linear_problem
from tests.command import rbnas

SOURCE = """
def lead(model, x, y, threat, generator, scale=1.0):
    best = model(x).topk(2).values
    return {"Lead": scale * (best[:, 0] - best[:, 1]), "Brightness": x.mean((1, 2, 3))}


def is_right(model, x, y, threat, generator):
    return model(x).argmax(1) == y
"""
TEST = open_dataset(resolve_dataset("digits"), None).load("test")
X, Y = TEST.batch(torch.arange(40), "cpu"), TEST.labels[:40]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "toy.py").write_text(SOURCE)
    keys = {"train.epochs": 1, "train.batch_size": 32}
    trained = rb.train(
        "lenet:width=0.1", dataset="digits", eps=0.1, defense="standard", set=keys, out="t", progress=False
    )
    next(tmp_path.glob("t/stages/*/model.safetensors")).rename("model.safetensors")
    return trained


def leads(model):
    return -model(X).topk(2).values.diff()[:, 0].detach()


def shown(report, name, title):
    (table,) = (table for table in report.details if table.name == name)
    return table.rows[0].values[title].mean


@pytest.mark.parametrize("out", [None, "run"])
def test_from_python(model, out):
    result = rb.evaluate(
        model, X, Y, eps=0.1, attacks="fgsm", measure=["toy.py:lead", "toy.py:is_right"], out=out
    )
    torch.testing.assert_close(result.per_image["lead"]["Lead"], leads(model), atol=1e-4, rtol=0)
    assert result.measurements["lead"]["Brightness"] == pytest.approx(X.mean().item())
    assert result.measurements["is_right"] == {"Mean": result.clean_accuracy}


def test_from_the_command_it_is_stored_and_reported(model, tmp_path):
    command = (
        "evaluate model.safetensors --dataset digits --eps 0.1 --limit 40 --attack fgsm --workers 1 --out run"
    )
    first = rbnas(*command.split(), "--measure", "toy.py:lead:scale=2")
    assert "Brightness" in first.out
    assert shown(rb.load_report("run"), "lead-scale-2", "Lead") == pytest.approx(
        2 * leads(model).mean().item(), rel=1e-4
    )
    assert "Brightness" in (tmp_path / "run/report/index.html").read_text(encoding="utf-8")
    again = rbnas(*command.split(), "--measure", "toy.py:lead:scale=2", "--json")
    assert "0 computed" in again.err and json.loads(again.out)["details"][0]["name"] == "lead-scale-2"


def test_in_a_grid_seeds_are_averaged_and_namesakes_get_a_table_each(model):
    grid = {
        "dataset": "digits",
        "eps": 0.1,
        "test_images": 40,
        "models": ["lenet:width=0.1"],
        "defenses": ["standard"],
    }
    grid |= {
        "ranking_attack": "fgsm",
        "measurements": ["toy.py:lead", "toy.py:lead:scale=2"],
        "train": {"epochs": 1},
    }
    once, twice = (
        table.rows[0].values["Lead"] for table in rb.bench(grid, seeds=2, workers=1, progress=False).details
    )
    assert (once.seeds, twice.mean) == (2, pytest.approx(2 * once.mean))


@pytest.mark.parametrize("answer", [lambda x: x.mean(), lambda x: x[:, 0, 0, 0] / 0, lambda x: {}])
def test_anything_but_a_finite_value_for_each_image_is_refused(answer):
    linear = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))
    with pytest.raises(PluginError):
        rb.evaluate(linear, X, Y, eps=0.1, attacks="fgsm", measure=lambda model, x, *_: answer(x))


def first_logit(model, x, y, threat, generator, *, column=0):
    return model(x)[:, column]


@pytest.mark.parametrize("stored", [False, True])
def test_namesakes_keep_their_own_values_of_the_models_own_output(tmp_path, stored):
    def distances(model, x, y, threat, generator):
        return {"file": model(x)[:, 2].bfloat16()}

    model, x, y = linear_problem(3, count=12)
    model = torch.nn.Sequential(model, torch.nn.Softmax(1))
    measure = [first_logit, partial(first_logit, column=1), distances]
    result = rb.evaluate(
        model, x, y, eps=0.01, attacks="fgsm", measure=measure, out=tmp_path if stored else None
    )
    assert list(result.per_image) == ["first_logit", "first_logit_2", "distances_2"]
    found = torch.stack([values for columns in result.per_image.values() for values in columns.values()], 1)
    assert torch.allclose(found, model(x), atol=0.01)


def test_a_scripted_model_is_stored_and_its_mode_does_not_matter(tmp_path):
    model, x, y = linear_problem(3, count=12)
    for mode in (True, False):
        rb.evaluate(model.train(mode), x, y, eps=0.01, attacks="fgsm", out=tmp_path)
    assert len(list(tmp_path.glob("stages/load-*"))) == 1
    scripted = torch.jit.script(model.requires_grad_())
    assert rb.evaluate(scripted, x, y, eps=0.01, attacks="fgsm", out=tmp_path).clean_accuracy == 1
