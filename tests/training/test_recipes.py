import numpy as np
import pytest

from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.registry import available
from robustbench_nas.training.settings import TrainSettings
from tests.training.helpers import trained


def recipe(name):
    return create("recipes", resolve("recipes", name))


@pytest.mark.parametrize(
    ("name", "epochs", "rate_by_epoch"),
    [
        ("wong2020", 15, {0: 0, 3: 0.08, 7.5: 0.2, 12: 0.08, 15: 0}),
        ("wong2020-mnist", 10, {0: 0, 2: 0.0025, 4: 0.005, 7: 0.0025, 10: 0}),
        ("rice2020", 200, {0: 0.1, 99.99: 0.1, 100.01: 0.01, 149.99: 0.01, 150.01: 0.001}),
        ("pang2021", 110, {99.99: 0.1, 100.01: 0.01, 104.99: 0.01, 105.01: 0.001}),
        ("zhang2019", 76, {73.99: 0.1, 74.01: 0.01}),
        ("wang2020", 120, {73.99: 0.01, 74.01: 1e-3, 88.99: 1e-3, 89.01: 1e-4, 98.99: 1e-4, 99.01: 1e-5}),
        ("wu2020", 200, {98.99: 0.1, 99.01: 0.01, 148.99: 0.01, 149.01: 0.001}),
        ("wang2023", 400, {5: 0.1, 10: 0.2, 140: 0.15, 205: 0.1, 400: 0}),
    ],
)
def test_a_recipes_rate_is_its_papers(name, epochs, rate_by_epoch):
    settings = TrainSettings(**recipe(name)["train"])
    assert (settings.epochs, settings.clip) == (epochs, 0)
    rates = {epoch: settings.learning_rate(epoch / epochs) for epoch in rate_by_epoch}
    assert rates == pytest.approx(rate_by_epoch)


@pytest.mark.parametrize("name", ["rice2020", "pang2021", "wu2020", "wang2023"])
def test_the_usual_attack_takes_ten_steps_of_two_levels(name):
    keys = recipe(name)
    options = resolve("defenses", keys["defenses"][0]).options
    assert (options["steps"], options["step"]) == (10, None)
    assert ThreatModel.parse(keys["eps"]).default_step(10) == pytest.approx(2 / 255)


@pytest.mark.parametrize("name", available("recipes"))
def test_a_recipe_names_its_source_and_trains_a_small_network(tmp_path, name):
    keys = recipe(name)
    assert keys["source"]
    for model in keys.get("models", ()):
        resolve("models", model)
    short = {"epochs": 2, "epoch_images": 16, "batch_size": 8, "pad": 0}
    _, result = trained(tmp_path, keys["defenses"][0], **keys["train"] | short)
    assert np.isfinite([epoch.loss for epoch in result.epochs]).tolist() == [True, True]
