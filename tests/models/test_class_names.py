"""A model file keeps the names of its classes, and test folders are matched by them."""

import json

import pytest
from PIL import Image

import robustbench_nas as rb
from tests.command import rbnas

COLOURS = ("blue", "green", "red")


def folder_of(path, colours, count):
    for colour in colours:
        (path / colour).mkdir(parents=True)
        for number in range(count):
            image = Image.new("RGB", (8, 8), colour)
            image.putpixel((0, 0), (number, count, 0))
            image.save(path / colour / f"{number}.png")
    return path


@pytest.fixture(scope="module")
def model_file(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    for split, count in (("train", 40), ("test", 2)):
        folder_of(root / split, COLOURS, count)
    keys = {"train.epochs": 6, "train.batch_size": 16}
    rb.train(
        "lenet:width=0.25",
        dataset=root,
        defense="standard",
        eps=0.01,
        set=keys,
        out=root / "run",
        progress=False,
    )
    (file,) = root.glob("run/stages/train-*/model.safetensors")
    return file


def evaluated(model_file, folder):
    return rbnas("evaluate", model_file, "--dataset", folder, "--eps", 0.01, "--attack", "fgsm", "--json")


def test_a_test_folder_that_lacks_a_class_keeps_the_others_places(model_file, tmp_path):
    ended = evaluated(model_file, folder_of(tmp_path, COLOURS[1:], 3))
    assert json.loads(ended.out)["clean_accuracy"] == 1


def test_a_class_that_the_model_never_saw_is_refused(model_file, tmp_path):
    ended = evaluated(model_file, folder_of(tmp_path, ("green", "red", "yellow"), 3))
    assert ended.code == 2 and "'yellow'" in ended.err
