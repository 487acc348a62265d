import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.checking import images_from

BYTES = torch.randint(256, (5, 3, 6, 7), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
X, Y = BYTES / 255, torch.tensor([0, 2, 1, 1, 0])
ARRAYS = BYTES.permute(0, 2, 3, 1).numpy()


class Stream(IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), strict=True)


@pytest.mark.parametrize(
    "value",
    [
        (X, Y),
        [BYTES.numpy(), Y.tolist()],
        TensorDataset(X.double(), Y, torch.arange(5)),
        Stream(),
        Subset(list(zip(ARRAYS, Y.numpy(), strict=True)), range(5)),
        [{"image": Image.fromarray(image), "label": int(y)} for image, y in zip(ARRAYS, Y, strict=True)],
        DataLoader(TensorDataset(X, Y), batch_size=2),
        DataLoader(TensorDataset(BYTES, Y), batch_size=2, shuffle=True, drop_last=True),
        DataLoader(Stream(), batch_size=3),
    ],
)
@pytest.mark.parametrize("most_bytes", [100, 10**6])
def test_every_form_gives_the_same_images_in_the_datasets_order(value, most_bytes):
    state = torch.get_rng_state()
    images = images_from(value, most_bytes)
    assert torch.equal(images.batch(torch.arange(5), "cpu"), X)
    assert torch.equal(images.labels, Y)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_loader_keeps_its_choice_of_images():
    assert images_from(DataLoader(TensorDataset(X, Y), sampler=[2, 1])).labels.tolist() == [1, 2]


def test_grey_pictures_have_one_channel_unless_they_follow_colour():
    grey, colour = (Image.fromarray(ARRAYS[0, ..., 0]), 0), (Image.fromarray(ARRAYS[0]), 1)
    assert torch.equal(images_from([grey]).pixels, BYTES[:1, :1])
    assert torch.equal(images_from([colour, grey]).pixels[1], BYTES[0, :1].expand(3, -1, -1))


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (X, "a Tensor alone"),
        (TensorDataset(X), "must give \\(image, label\\)"),
        (TensorDataset(X[:0], Y[:0]), "empty"),
        (DataLoader(TensorDataset(X * 4 - 2, Y)), "mean= and std="),
        ([(X[0], 0), (X[1, :, :5], 1)], "differ in shape"),
        ([(X[0], "cat")], "labels must be"),
        ([(X[0], np.eye(3)[0])], "one-hot"),
    ],
)
def test_bad_data_gets_its_hint(value, message):
    with pytest.raises(InputError, match=message):
        images_from(value)


def test_transparent_images_are_refused():
    with pytest.raises(InputError, match=r"transparent.*convert"):
        images_from([(Image.new("RGBA", (5, 5)), 0)] * 3)
