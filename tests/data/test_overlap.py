import pytest
import torch
from PIL import Image

from robustbench_nas.data import overlap
from robustbench_nas.data.datasets import resolve_dataset
from robustbench_nas.data.images import TensorImages
from robustbench_nas.data.reading.decoding import Decoder
from robustbench_nas.planning.resolving.inputs import Inputs
from robustbench_nas.stages.inputs import open_data
from tests.data.test_folders import opened, write


@pytest.fixture
def root(tmp_path):
    write(tmp_path, "train/a/own.png", "train/b/own.png", "test/a/1.png", "test/b/2.jpg")
    return tmp_path


def planned(root):
    return Inputs(None).training_images(resolve_dataset(str(root)))[0]


def test_a_test_image_is_left_out_in_whatever_format_it_was_saved_again(root):
    before = planned(root)
    with Image.open(root / "test/a/1.png") as one, Image.open(root / "test/b/2.jpg") as two:
        one.save(root / "train/a/packed.png", compress_level=0)
        one.convert("RGBA").save(root / "train/b/alpha.tif")
        two.save(root / "train/b/was_jpeg.bmp")
    after = planned(root)
    assert [path.name for path in open_data(after, None)[1].paths] == ["own.png", "own.png"]
    assert after.fingerprint == before.fingerprint != opened(root).load("train").fingerprint()


def test_floats_are_compared_but_for_their_rounding():
    levels, y = torch.randint(256, (4, 1, 16, 16), dtype=torch.uint8), torch.zeros(4)
    for floats in (levels * (1 / 255), (levels / 255).half()):
        for train in (levels, levels / 255):
            assert overlap.rows_not_in(TensorImages(floats[:2], y[:2]), TensorImages(train, y)).tolist() == [
                2,
                3,
            ]
    faint = TensorImages(torch.rand(4, 1, 16, 16) / 1000, y)
    assert overlap.rows_not_in(faint.subset(torch.arange(2)), faint).tolist() == [2, 3]


def test_a_large_folder_is_decoded_in_part_and_once(root, monkeypatch):
    monkeypatch.setenv("HOME", str(root / ".home"))
    monkeypatch.setattr(overlap, "_FEWEST_FILES_REMEMBERED", 2)
    write(root, "train/a/other_size.png", shape=(20, 20, 3))
    dataset, decoded, decode = opened(root, ":size=4"), [], Decoder.__call__
    test, train = dataset.load("test"), dataset.load("train")
    monkeypatch.setattr(
        Decoder, "__call__", lambda self, path: decoded.append(path.name) or decode(self, path)
    )
    for _ in range(2):
        assert overlap.rows_not_in(test, train).tolist() == [0, 1, 2]
    assert sorted(decoded) == ["1.png", "2.jpg", "own.png", "own.png"]
    with Image.open(root / "test/a/1.png") as image:
        image.save(root / "train/b/own.png", compress_level=0)
    train = opened(root, ":size=4").load("train")
    assert {train.paths[row].parent.name for row in overlap.rows_not_in(test, train)} == {"a"}
