import pytest
from PIL import Image

from robustbench_nas import InputError
from robustbench_nas.data.datasets import open_dataset, resolve_dataset

# Chihuahua and Mexican hairless are the first and last dogs; then a timber wolf, a tabby cat and a bee.
LABELS = {"n02085620": 0, "n02113978": 0, "n02114367": None, "n02123045": 1, "n02206856": 8}


def opened(data_dir, options=""):
    return open_dataset(resolve_dataset(f"restricted-imagenet:size=8,{options}"), data_dir)


def test_classes_are_grouped_and_the_others_left_out(tmp_path):
    for split in ("train", "val"):
        for shade, name in enumerate(LABELS):
            (folder := tmp_path / "imagenet" / split / name).mkdir(parents=True)
            Image.new("L", (20, 10 + shade), shade).save(folder / "image.png")
    dataset = opened(tmp_path)
    images = dataset.load("test")
    shades = (255 * images.batch(images.labels.argsort(stable=True), "cpu")[:, 0, 0, 0]).round().tolist()
    assert (shades, sorted(images.labels.tolist())) == ([0, 1, 3, 4], [0, 0, 1, 8])
    assert (dataset.info.name, dataset.info.classes, dataset.info.channels) == ("restricted-imagenet", 9, 3)
    with pytest.raises(InputError, match="Leave test_share out"):
        opened(tmp_path, "test_share=0.5")


def test_a_missing_imagenet_says_where_to_put_it(tmp_path):
    with pytest.raises(InputError, match="folder=PATH"):
        opened(tmp_path)


def test_the_sample_has_all_nine_classes_and_can_be_divided(data_dir):
    dataset = opened(data_dir, "folder=imagenet-sample,test_share=0.4")
    train, test = dataset.load("train"), dataset.load("test")
    assert set(train.labels.tolist()) == set(test.labels.tolist()) == set(range(9))
    assert not set(train.paths) & set(test.paths)
