import tracemalloc

import numpy as np
import pytest
import torch

import robustbench_nas as rb
from robustbench_nas import InputError
from robustbench_nas.data.reading.extra_images import ExtraImages
from robustbench_nas.training.loop.batches import BatchSource
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.settings import TrainSettings
from tests.training.helpers import CPU, DIGITS, IMAGES

PIXELS = np.random.default_rng(0).integers(256, size=(50, 8, 8, 1), dtype=np.uint8)
LABELS = np.arange(50) % 10


def saved(folder, save=np.savez, **arrays):
    save(folder / "extra.npz", **{"image": PIXELS, "label": LABELS} | arrays)
    return ExtraImages(folder / "extra.npz", DIGITS.info)


@pytest.mark.parametrize(
    "way",
    [
        {},
        {"save": np.savez_compressed},
        {"image": np.asfortranarray(PIXELS), "label": LABELS.astype(">i2")},
        {"image": PIXELS[..., 0], "label": LABELS[:, None]},
    ],
)
def test_each_batch_has_its_fraction_of_extra_images_with_their_labels(tmp_path, way):
    settings, extra = TrainSettings(batch_size=10, epoch_images=30, extra_share=0.7), saved(tmp_path, **way)
    source = BatchSource(Examples.of(IMAGES), extra, settings, classes=10, seed=0, device=CPU)
    pixels = torch.cat(
        [IMAGES.batch(torch.arange(len(IMAGES)), CPU), torch.tensor(PIXELS).permute(0, 3, 1, 2) / 255]
    )
    labels, batches = (
        torch.cat([IMAGES.labels, torch.tensor(LABELS)]),
        [batch for batch, _ in source.epoch(0)],
    )
    assert [(len(ids), int((ids >= len(IMAGES)).sum())) for _, _, ids in batches] == [(10, 7)] * 3
    assert all(torch.equal(x, pixels[ids]) and torch.equal(y, labels[ids]) for x, y, ids in batches)
    assert not torch.equal(batches[0].ids[3:], next(source.epoch(1))[0].ids[3:])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_file_is_never_read_into_memory(tmp_path, save):
    save(tmp_path / "big.npz", image=np.zeros((100_000, 8, 8), np.uint8), label=np.zeros(100_000, int))
    tracemalloc.start()
    try:
        images = ExtraImages(tmp_path / "big.npz", DIGITS.info)
        assert images.batch(torch.tensor([99_999]), CPU).shape == (1, 1, 8, 8)
        assert tracemalloc.get_traced_memory()[1] < 100_000 * 64 / 4
    finally:
        tracemalloc.stop()


def test_the_digest_follows_the_content_alone(tmp_path):
    plain = saved(tmp_path).digest()
    assert saved(tmp_path, np.savez_compressed).digest() == plain
    assert (
        plain
        != saved(tmp_path, label=LABELS[::-1]).digest()
        != saved(tmp_path, image=PIXELS[::-1]).digest()
        != plain
    )


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"image": PIXELS / 255}, "uint8"),
        ({"image": PIXELS[:, :4]}, r"\(8, 8, 1\)"),
        ({"image": PIXELS[:0], "label": LABELS[:0]}, "one or more"),
        ({"label": LABELS[1:]}, "each of the 50"),
        ({"label": LABELS.astype(object)}, "whole number"),
        ({"label": LABELS + 1}, "label 10"),
        ({"save": lambda file, image, label: np.savez(file, x=image, y=label)}, "holds x, y"),
        ({"save": lambda file, **_: file.write_text("<html>")}, "numpy.savez"),
        ({"save": lambda *_, **__: None}, "Cannot read"),
    ],
)
def test_a_file_that_does_not_fit_is_refused(tmp_path, arrays, message):
    with pytest.raises(InputError, match=message):
        saved(tmp_path, **arrays).labels_at(torch.arange(50))


def test_a_training_that_lacks_its_extra_images_does_not_start(tmp_path):
    keys = {"train.extra_share": 0.7}
    with pytest.raises(InputError, match=r"70% of each batch.*train\.extra_images.*train\.extra_share = 0"):
        rb.train("lenet:width=0.1", dataset="digits", eps=0.1, set=keys, out=tmp_path / "run", progress=False)
    assert not list(tmp_path.rglob("stages"))
