"""Checking the tensors, arrays, datasets and loaders that users give as images and labels."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, IterableDataset, RandomSampler

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.images import Images, TensorImages
from robustbench_nas.data.reading.decoding import eight_bit
from robustbench_nas.data.spooled import Spool, SpooledImages
from robustbench_nas.runtime.seeding import seeded_globals

_ROUNDING = 1e-5
_NOT_DATASETS = (Tensor, np.ndarray, str, Mapping)
_ITEM_KEYS = (("image", "images", "img", "pixel_values", "x"), ("label", "labels", "target", "targets", "y"))


def images_from(value: Any, most_bytes: int = 2**30) -> Images:
    """Reads and checks a pair (images, labels), a torch `Dataset` or a `DataLoader`, once.

    A stream of over `most_bytes` goes to a temporary file.
    """
    if isinstance(value, Images):
        return value
    if isinstance(value, tuple | list) and len(value) == 2 and not isinstance(value[0], tuple | Mapping):
        return checked_images(*value)
    # Loaders and random transforms draw from the global generators, which the user's code owns.
    with seeded_globals(0):
        return _gathered(_batches(value), most_bytes)


def checked_images(images: Any, labels: Any) -> TensorImages:
    """Turns a user's tensors or arrays into `Images`. The originals are never written to."""
    pixels = as_tensor(images, "images")
    _check_shape(tuple(pixels.shape))
    classes = _checked_labels(as_tensor(labels, "labels"), len(pixels))
    return TensorImages(checked_range(pixels), classes)


def as_tensor(values: Any, what: str) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach()
    try:
        # torch takes neither read-only arrays nor negative strides.
        return torch.from_numpy(np.require(values, requirements=["C", "W"]))
    except (TypeError, ValueError, RuntimeError):
        raise InputError(
            f"The {what} must be one tensor or array of numbers; this {type(values).__name__} is not."
        ) from None


def _check_shape(shape: tuple[int, ...]) -> None:
    if 0 in shape:
        raise InputError(f"There are no images: their shape is {shape}.")
    wanted = f"Images must have the shape (count, channels, height, width), not {shape}."
    if len(shape) == 3:
        raise InputError(f"{wanted} Use images[:, None] for greyscale images, or image[None] for one image.")
    if len(shape) != 4:
        raise InputError(wanted)
    if _has_channels_last(shape):
        raise InputError(
            f"{wanted} Move the channels: permute(0, 3, 1, 2), or NumPy's transpose(0, 3, 1, 2)."
        )


def channels_first(pixels: Tensor) -> Tensor:
    """Files and datasets also keep images as (count, height, width), or with the channels last."""
    if pixels.ndim == 3:
        return pixels[:, None]
    return pixels.permute(0, 3, 1, 2) if pixels.ndim == 4 and _has_channels_last(pixels.shape) else pixels


def _has_channels_last(shape: tuple[int, ...]) -> bool:
    return shape[3] in (1, 3) and shape[1] > 4


def checked_range(pixels: Tensor) -> Tensor:
    if pixels.dtype == torch.uint8:
        if pixels.max() == 1:
            raise InputError(
                "These uint8 images hold only 0 and 1, but uint8 pixels run from 0 to 255. "
                "If 1 means white, pass them as floats."
            )
        return pixels
    if not pixels.is_floating_point():
        raise InputError(f"Images must be uint8, or floats in [0, 1], not {pixels.dtype}. Convert them.")
    low, high = (float(bound) for bound in torch.aminmax(pixels))
    if not np.isfinite([low, high]).all():
        raise InputError("The images hold NaN or infinite values. Pixels must be in [0, 1].")
    if low < -_ROUNDING or high > 1 + _ROUNDING:
        raise InputError(
            f"Pixels must be in [0, 1], but these run from {low:.6g} to {high:.6g}. "
            "If they are in 0-255, divide by 255. If they are normalised, pass the plain images, so that ε "
            "is measured in pixels. Normalise inside the model, or give an evaluation the normalisation as "
            "mean= and std= (--mean and --std)."
        )
    return pixels.float() if low >= 0 and high <= 1 else pixels.float().clamp(0, 1)


def _checked_labels(labels: Tensor, count: int) -> Tensor:
    if labels.shape not in ((count,), (count, 1)):
        hint = " For one-hot labels use labels.argmax(1)." if labels.ndim == 2 else ""
        raise InputError(
            f"{count} images need {count} labels, one class index each; "
            f"the labels have the shape {tuple(labels.shape)}.{hint}"
        )
    labels = labels.cpu().flatten()
    indices = labels.long()
    if (labels.is_floating_point() and (indices != labels).any()) or indices.min() < 0:
        raise InputError("Labels must be class indices: whole numbers from 0 up.")
    return indices


def _batches(source: Any) -> Iterator[tuple[Tensor, Tensor]]:
    if isinstance(source, DataLoader):
        for batch in _unshuffled(source):
            images, labels = _image_and_label(batch)
            yield channels_first(as_tensor(images, "images")), as_tensor(labels, "labels")
        return
    mode = None
    for item in _items(source):
        image, label = _image_and_label(item)
        if isinstance(image, Image.Image):
            if image.has_transparency_data and np.asarray(image.convert("RGBA"))[..., 3].min() < 255:
                raise InputError(
                    "An image has transparent pixels. Give the dataset a transform that puts it on the "
                    'background that the model is to see, or that drops alpha with image.convert("RGB").'
                )
            mode = mode or ("L" if Image.getmodebase(image.mode) == "L" else "RGB")
            image = np.array(eight_bit(image, "An image").convert("RGB" if image.mode == "RGB" else mode))
        yield channels_first(as_tensor(image, "images")[None]), as_tensor(label, "labels")[None]


def _unshuffled(loader: DataLoader[Any]) -> DataLoader[Any]:
    """Results for each image are of use only in an order that the user knows: the dataset's."""
    sampler = loader.sampler
    if type(sampler) is not RandomSampler or sampler.replacement or len(sampler) != len(sampler.data_source):
        return loader
    return DataLoader(
        loader.dataset,
        loader.batch_size,
        num_workers=loader.num_workers,
        collate_fn=loader.collate_fn,
        worker_init_fn=loader.worker_init_fn,
    )


def _items(source: Any) -> Iterable[Any]:
    if isinstance(source, IterableDataset):
        return source
    is_indexed = hasattr(source, "__len__") and hasattr(source, "__getitem__")
    if not is_indexed or (not isinstance(source, Dataset) and isinstance(source, _NOT_DATASETS)):
        raise InputError(
            "Give the data as images with their labels, a torch Dataset with a length, or a DataLoader; "
            f"a {type(source).__name__} alone is none of these."
        )
    return (source[index] for index in range(len(cast(Sized, source))))


def _image_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, tuple | list) and len(item) >= 2:
        return item[0], item[1]
    if isinstance(item, Mapping):
        images, labels = ([item[key] for key in item if str(key).lower() in names] for names in _ITEM_KEYS)
        if len(images) == len(labels) == 1:
            return images[0], labels[0]
    found = f"the keys {list(item)}" if isinstance(item, Mapping) else f"a {type(item).__name__}"
    raise InputError(f"The data must give (image, label), or the keys 'image' and 'label'; it gives {found}.")


def _gathered(batches: Iterator[tuple[Tensor, Tensor]], most_bytes: int) -> Images:
    held: list[Tensor] = []
    labels: list[int] = []
    spool, size, brightest = None, 0, 0.0
    for pixels, classes in _alike(batches):
        labels += _checked_labels(classes, len(pixels)).tolist()
        # Whether bytes hold only 0 and 1 shows in all of them together.
        pixels = pixels.cpu() if pixels.dtype == torch.uint8 else checked_range(pixels.cpu())
        held.append(pixels.clone())  # A loader may use its buffer again.
        size, brightest = size + pixels.nbytes, max(brightest, float(pixels.max()))
        if size > most_bytes:
            spool = spool or Spool(pixels.shape[1:])
            while held:
                spool.add(held.pop(0))
    if not labels:
        raise InputError("There are no images: the dataset or loader is empty.")
    if spool is None:
        return checked_images(torch.cat(held), torch.tensor(labels))
    checked_range(pixels.new_full((1,), brightest))
    return SpooledImages(spool, torch.arange(len(labels)), torch.tensor(labels))


def _alike(batches: Iterator[tuple[Tensor, Tensor]]) -> Iterator[tuple[Tensor, Tensor]]:
    layout = None
    for pixels, classes in batches:
        _check_shape(tuple(pixels.shape))
        found = tuple(pixels.shape[1:]), pixels.dtype
        if found != (layout := layout or found):
            raise InputError(
                f"The images differ in shape or type: {layout} and {found}. "
                "Give the dataset a transform that converts, resizes and crops them all alike."
            )
        yield pixels, classes
