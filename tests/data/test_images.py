import numpy as np
import pytest
import torch

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.checking import checked_images
from robustbench_nas.data.images import TensorImages

X = torch.rand(4, 3, 6, 5, generator=torch.Generator().manual_seed(0))
Y = torch.tensor([0, 1, 2, 1])


def everything(images):
    return images.batch(torch.arange(len(images)), "cpu")


def test_uint8_is_scaled_as_torchvision_scales_it():
    pixels = (X * 255).to(torch.uint8)
    assert torch.equal(everything(checked_images(pixels, Y)), pixels / 255)


@pytest.mark.parametrize(
    "convert",
    [
        lambda x: x.numpy(),
        lambda x: x.double().numpy(),
        lambda x: x.numpy()[..., ::-1].copy()[..., ::-1],
        lambda x: np.broadcast_to(x.numpy(), x.shape),
        lambda x: x.to(memory_format=torch.channels_last),
        lambda x: x.clone().requires_grad_(),
    ],
)
def test_every_container_gives_the_same_images(convert):
    images = checked_images(convert(X), Y.numpy().astype(np.uint8)[:, None])
    assert torch.equal(everything(images), X)
    assert torch.equal(images.labels, Y)
    assert images.fingerprint() == TensorImages(X, Y).fingerprint()


def test_rounding_is_forgiven_and_the_callers_array_is_untouched():
    x = X.clone()
    x[0, 0, 0, :2] = torch.tensor([-3e-8, 1 + 2e-7])
    before = x.clone()
    assert everything(checked_images(x, Y))[0, 0, 0, :2].tolist() == [0, 1]
    assert torch.equal(x, before)


def test_writing_to_a_batch_changes_nothing():
    x = X.clone()
    everything(checked_images(x, Y)).zero_()
    assert torch.equal(x, X)


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        ((X - 0.5) / 0.25, Y, r"from -1\.9.* to 1\.9.*mean= and std="),
        (X * 255, Y, "divide by 255"),
        (X.log().log(), Y, "NaN"),
        ((X * 255).long(), Y, "uint8"),
        (X.round().to(torch.uint8), Y, "only 0 and 1"),
        (X[:0], Y[:0], "no images"),
        (X[:, 0], Y, r"images\[:, None\]"),
        (X.flatten(1), Y, "count, channels"),
        (X.permute(0, 2, 3, 1), Y, "permute"),
        (["a.png"], Y, "tensor or array"),
        (X, Y[:3], "4 images need 4 labels"),
        (X, torch.eye(4), "argmax"),
        (X, Y - 1, "from 0 up"),
        (X, Y + 0.5, "whole numbers"),
        (X, ["cat"] * 4, "tensor or array"),
    ],
)
def test_bad_input_gets_its_hint(images, labels, message):
    with pytest.raises(InputError, match=message):
        checked_images(images, labels)


def test_the_fingerprint_follows_pixels_labels_and_shape():
    variants = [(X, Y), (1 - X, Y), (X, Y.flip(0)), (X.reshape(4, 3, 5, 6), Y)]
    assert len({TensorImages(*variant).fingerprint() for variant in variants}) == 4


def test_a_subset_keeps_pixels_with_their_labels():
    subset = TensorImages(X, Y).subset(torch.tensor([2, 0]))
    assert torch.equal(everything(subset), X[[2, 0]])
    assert subset.labels.tolist() == [2, 0]


@pytest.mark.cuda
def test_pixels_move_to_the_gpu_as_they_are():
    images = TensorImages((X * 255).to(torch.uint8), Y).to("cuda")
    assert (images.pixels.is_cuda, images.pixels.dtype, images.labels.is_cuda) == (True, torch.uint8, False)
