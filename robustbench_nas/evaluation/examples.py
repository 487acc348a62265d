"""Saving the images that attacks broke, and a picture of a few."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.pictures import draw_examples
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.batching import image_shape, pooled
from robustbench_nas.evaluation.evaluator import Receiver

ARCHIVE, PICTURE = "adversarial.npz", "examples.png"
_SHOWN = 8


class Examples:
    """A copy of the images, on disk, in which each broken one gives way to its adversarial version."""

    def __init__(self, images: Images, folder: Path, scratch: Path) -> None:
        self._images, self._folder, self._scratch = images, folder, scratch
        # Mapping an empty file would reserve no room, and a full disk would then kill the process.
        with (scratch / "pixels").open("wb") as file:
            file.writelines(x.numpy().tobytes() for _, x, _ in pooled(images, torch.device("cpu")))
        shape = len(images), *image_shape(images)
        self._pixels = np.memmap(scratch / "pixels", np.float32, "r+", shape=shape)
        self._broken = np.zeros(len(images), dtype=bool)

    def receive(self, rows: Tensor, x_adv: Tensor, broken: Tensor) -> None:
        self._pixels[rows[broken].numpy()] = x_adv[broken].clamp(0, 1).numpy()
        self._broken[rows[broken].numpy()] = True

    def save(self) -> None:
        labels = self._images.labels.numpy()
        np.savez(self._scratch / ARCHIVE, images=self._pixels, labels=labels, broken=self._broken)
        self._picture().savefig(self._scratch / PICTURE, dpi=120)
        for name in (ARCHIVE, PICTURE):
            (self._scratch / name).replace(self._folder / name)

    def _picture(self) -> Figure:
        rows = self._broken.nonzero()[0][:_SHOWN]
        figure = Figure(figsize=(1 + 1.4 * max(2, len(rows)), 4.6), layout="constrained")
        if not len(rows):
            figure.suptitle("No attack broke an image.")
            return figure
        clean = self._images.batch(torch.from_numpy(rows), "cpu").numpy()
        titles = [(f"image {row}\nlabel {self._images.labels[row]}", "") for row in rows]
        draw_examples(figure, clean, self._pixels[rows], titles)
        return figure


@contextmanager
def collecting(images: Images, folder: Path) -> Iterator[Receiver]:
    """Gives a receiver that saves adversarial images. `folder` changes only if the block ends well."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(dir=folder, prefix=".partial", ignore_cleanup_errors=True)
    except OSError as error:
        raise InputError(
            f"Cannot save images in {folder}: {error.strerror}. Name a writable folder."
        ) from None
    with scratch as path:
        examples = Examples(images, folder, Path(path))
        yield examples.receive
        examples.save()
