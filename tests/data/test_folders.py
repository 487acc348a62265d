import shutil

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from torchvision import datasets, transforms

import robustbench_nas as rb
from robustbench_nas.core.errors import InputError
from robustbench_nas.data import files
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from robustbench_nas.models.class_order import refuse_unknown_order


def write(root, *names, shape=(6, 9, 3)):
    for name in names:
        pixels = np.random.default_rng(list(name.encode())).integers(256, size=shape, dtype=np.uint8)
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(root / name)


def opened(root, options=""):
    return open_dataset(resolve_dataset(f"{root}{options}"), None, afresh=True)


def everything(images):
    return images.batch(torch.arange(len(images)), "cpu")


def test_it_reads_what_torchvision_reads_but_classes_take_turns(tmp_path):
    write(tmp_path, "cat/1.png", "cat/more/2.PNG", "dog/1.png", "dog/2.bmp")
    theirs = torch.stack([x for x, _ in datasets.ImageFolder(tmp_path, transforms.ToTensor())])
    write(tmp_path, ".ipynb_checkpoints/1.png", "__MACOSX/cat/1.png", "cat/._1.png")
    (tmp_path / "cat" / "notes.txt").touch()
    dataset = opened(tmp_path)
    images = dataset.load("test")
    assert (dataset.info.classes, images.labels.tolist()) == (2, [0, 1, 0, 1])
    assert torch.equal(everything(images), theirs[[0, 2, 1, 3]])
    with pytest.raises(InputError, match="train/"):
        dataset.load("train")


def test_unlike_images_get_imagenets_resize_and_crop(tmp_path):
    write(tmp_path, "a/1.png", shape=(301, 450, 3))
    write(tmp_path, "b/1.png", shape=(97, 60))
    usual = transforms.Compose([transforms.Resize(256), transforms.CenterCrop(224), transforms.ToTensor()])
    theirs = torch.stack([x for x, _ in datasets.ImageFolder(tmp_path, usual)])
    assert torch.equal(everything(opened(tmp_path).load("test")), theirs)
    usual.transforms[0] = transforms.Resize(256, transforms.InterpolationMode.BICUBIC)
    bicubic = opened(tmp_path, ":interpolation=bicubic").load("test")
    assert torch.equal(everything(bicubic)[0], datasets.ImageFolder(tmp_path, usual)[0][0])
    assert bicubic.fingerprint() != opened(tmp_path).load("test").fingerprint()
    assert everything(opened(tmp_path, ":size=16,channels=1").load("test")).shape == (2, 1, 16, 16)


def test_a_test_split_that_lacks_a_class_keeps_the_training_labels(tmp_path):
    write(tmp_path, "train/a/1.png", "train/b/1.png", "train/c/1.png", "val/c/1.png", "test/unlabelled.png")
    dataset = opened(tmp_path)
    assert (dataset.load("train").labels.tolist(), dataset.load("test").labels.tolist()) == ([0, 1, 2], [2])


def test_wordnet_ids_get_their_imagenet_indices(tmp_path):
    write(tmp_path, "n01440764/tench.png", "n02123045/tabby.png", "n15075141/toilet_tissue.png")
    dataset = opened(tmp_path)
    assert (dataset.info.classes, dataset.load("test").labels.tolist()) == (1000, [0, 281, 999])
    assert opened(tmp_path, ":labels=sorted").info.classes == 3


def test_numbers_that_sort_out_of_order_need_a_decision(tmp_path):
    write(tmp_path, *(f"{label}/1.png" for label in range(11)))
    with pytest.raises(InputError, match=r"'10' could mean label 10, or label 2.*labels=numbers"):
        opened(tmp_path)
    assert opened(tmp_path, ":labels=numbers").load("test").labels[:4].tolist() == [0, 1, 10, 2]
    assert opened(tmp_path, ":labels=sorted").load("test").labels[:4].tolist() == [0, 1, 2, 3]


def test_sixteen_bit_greys_are_scaled_not_clipped(tmp_path):
    write(tmp_path, "b/1.png", shape=(1, 3))
    (tmp_path / "a").mkdir()
    Image.fromarray(np.array([[0, 13107, 65535]], np.uint16)).save(tmp_path / "a" / "1.png")
    assert everything(opened(tmp_path).load("test"))[0].flatten().tolist() == pytest.approx([0, 0.2, 1])


def test_the_fingerprint_follows_the_content_and_not_the_place(tmp_path):
    write(tmp_path / "one", "a/1.png", "b/1.png")
    for name in ("copy", "changed"):
        shutil.copytree(tmp_path / "one", tmp_path / name)
    write(tmp_path / "changed", "a/2.png")
    (tmp_path / "changed/a/2.png").replace(tmp_path / "changed/a/1.png")
    names = ("one", "copy", "changed", "one:size=4")
    one, copy, *others = (opened(tmp_path / name).load("test").fingerprint() for name in names)
    assert one == copy
    assert one not in others


def test_a_small_folder_is_decoded_once_and_a_large_one_streams(tmp_path, monkeypatch):
    write(tmp_path, "a/1.png", "b/1.png")
    images = opened(tmp_path).load("test")
    kept = images.to("cpu")
    assert torch.equal(kept.pixels / 255, everything(images))
    assert kept.fingerprint() == images.fingerprint()
    monkeypatch.setattr(files, "_MOST_BYTES_KEPT", 100)
    assert images.to("cpu") is images


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no class folders"),
        (["1.png"], "no class folders"),
        (["train/1.png", "test/1.png"], "no class folders"),
        (["only/1.png"], "make 1 classes"),
        (["train/cat/1.png", "train/dog/1.png", "test/Cat/1.png"], "'Cat' has no folder"),
    ],
)
def test_a_wrong_layout_gets_its_hint(tmp_path, names, message):
    write(tmp_path, *names)
    with pytest.raises(InputError, match=message):
        opened(tmp_path)


@pytest.mark.parametrize("keep", [0, 100])
def test_a_damaged_image_is_named(tmp_path, keep):
    write(tmp_path, "a/1.png", "b/bad.png")
    (tmp_path / "b/bad.png").write_bytes((tmp_path / "b/bad.png").read_bytes()[:keep])
    with pytest.raises(InputError, match=r"bad\.png"):
        opened(tmp_path)


def codes(dataset):
    return [warning.code for warning in dataset.reading.warnings]


def save_twice(root, image, name="1.png", **options):
    for folder in "ab":
        (root / folder).mkdir(parents=True)
        image.save(root / folder / name, **options)


@pytest.mark.parametrize("tag", range(1, 9))
@pytest.mark.parametrize("name", ["1.jpg", "1.png"])
def test_photographs_are_turned_upright(tmp_path, tag, name):
    exif = Image.Exif()
    exif[0x112] = tag
    save_twice(tmp_path, Image.linear_gradient("L").rotate(30).resize((9, 6)), name, exif=exif)
    with Image.open(tmp_path / "a" / name) as image:
        stored, upright = (transforms.ToTensor()(each) for each in (image, ImageOps.exif_transpose(image)))
    turned, left = (opened(tmp_path, options).load("test") for options in ("", ":orientation=stored"))
    assert torch.equal(everything(turned)[0], upright)
    assert torch.equal(everything(left)[0], stored)
    assert (turned.fingerprint() == left.fingerprint()) == (tag == 1)


def test_an_ordinary_folder_keeps_its_released_fingerprint(tmp_path):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / "1.ppm").write_bytes(b"P5 2 2 255 " + 4 * name.encode())
    assert opened(tmp_path).load("test").fingerprint() == "d19b2abbc5f365d0"


def test_transparency_needs_a_decision(tmp_path):
    save_twice(tmp_path / "clear", Image.fromarray(np.array([[[102, 0], [102, 255], [0, 51]]], np.uint8)))
    save_twice(tmp_path / "opaque", Image.new("RGBA", (2, 2), "red"))
    with pytest.raises(InputError, match=r"1\.png has transparent pixels.*:background=white"):
        opened(tmp_path / "clear")
    assert everything(opened(tmp_path / "opaque").load("test"))[0, :, 0, 0].tolist() == [1, 0, 0]
    prints = set()
    for background, expected in {
        "white": [1, 0.4, 0.8],
        "black": [0, 0.4, 0],
        "ignore": [0.4, 0.4, 0],
    }.items():
        dataset = opened(tmp_path / "clear", f":background={background}")
        assert everything(dataset.load("test"))[0].flatten().tolist() == pytest.approx(expected)
        assert not codes(dataset)
        prints.add(dataset.load("test").fingerprint())
    assert len(prints) == 3


def test_a_transparent_image_outside_the_sample_is_refused_too(tmp_path):
    save_twice(tmp_path, Image.new("RGBA", (2, 2), "red"))
    images = opened(tmp_path).load("test")
    Image.new("RGBA", (2, 2)).save(tmp_path / "b" / "1.png")
    with pytest.raises(InputError, match="transparent"):
        everything(images)


@pytest.mark.parametrize("name", ["1.png", "1.tif", "1.pgm"])
def test_twelve_bits_in_a_file_of_sixteen(tmp_path, name):
    save_twice(tmp_path, Image.fromarray(np.array([[0, 819, 4095]], np.uint16)), name)
    for options, expected in (("", ["bit-depth"]), (":bits=12", [])):
        dataset = opened(tmp_path, options)
        assert everything(dataset.load("test"))[0].flatten().tolist() == pytest.approx([0, 0.2, 1])
        assert codes(dataset) == expected
    with pytest.raises(InputError, match=":bits=12"):
        opened(tmp_path, ":bits=10")


def test_linked_folders_are_followed_but_not_in_circles(tmp_path):
    write(tmp_path, "data/a/1.png", "elsewhere/b/2.png", "elsewhere/more/3.png")
    links = {"b": "elsewhere/b", "a/more": "elsewhere/more", "a/up": "data", "a/more/back": "data/a"}
    for link, target in links.items():
        (tmp_path / "data" / link).symlink_to(tmp_path / target)
    assert sorted(opened(tmp_path / "data").load("test").labels.tolist()) == [0, 0, 1]
    (tmp_path / "data" / "aa").symlink_to(tmp_path / "unmounted")
    with pytest.raises(InputError, match="unmounted, which is not there"):
        opened(tmp_path / "data", ":size=4")


def test_an_absurd_shape_is_refused_before_it_is_resized(tmp_path):
    write(tmp_path, "a/1.png")
    write(tmp_path, "b/strip.png", shape=(2, 20_000))
    with pytest.raises(InputError, match=r"strip\.png is 20000x2"):
        opened(tmp_path)


@pytest.mark.parametrize("names", [["c1", "c10", "c2"], ["Ant", "Cow", "bee"]])
def test_classes_whose_order_is_ambiguous(tmp_path, names):
    write(tmp_path, *(f"{name}/1.png" for name in names))
    (tmp_path / "order.txt").write_text("\r\n".join([names[2], "absent", *names[:2]]), encoding="utf-8-sig")
    for options, labels in (
        ("", [0, 1, 2]),
        (":labels=sorted", [0, 1, 2]),
        (":labels=natural", [0, 2, 1]),
        (":class_names=order.txt", [2, 3, 0]),
    ):
        dataset = opened(tmp_path, options)
        assert (dataset.load("test").labels.tolist(), codes(dataset)) == (labels, [])
        assert bool(dataset.reading.unknown_order) == (not options)


def test_an_ambiguous_order_stops_only_a_model_that_has_no_names_for_its_classes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(
        tmp_path / "data",
        *(f"{s}/{c}/{n}.png" for s in ("train", "test") for c in ("c2", "c10") for n in "123"),
    )
    keys = {"train.epochs": 1, "train.held_out": 0}
    model = rb.train(
        "lenet:width=0.1",
        dataset="data:size=8",
        eps=0.1,
        defense="standard",
        set=keys,
        out="run",
        progress=False,
    )
    torch.save(model.state_dict(), "plain.pt")
    grid = {"dataset": "data:size=8", "eps": 0.1, "ranking_attack": "fgsm", "pretrained": True}
    with pytest.raises(InputError, match=r"'c10'.*:labels=natural"):
        rb.bench(grid | {"models": ["lenet:width=0.1"], "weights": "plain.pt"}, out="other", progress=False)
    refuse_unknown_order(str(next(tmp_path.rglob("model.safetensors"))), None, opened("data"))


def test_class_folders_that_count_from_one(tmp_path):
    write(tmp_path, "1/1.png", "10/1.png", "2/1.png")
    with pytest.raises(InputError, match=":first_label=1"):
        opened(tmp_path)
    assert opened(tmp_path, ":first_label=1").load("test").labels.tolist() == [0, 9, 1]
