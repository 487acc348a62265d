"""Tiny ImageNet, in the layout of its archive."""

import io
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import torch

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.data.built_in.fetching import read_or_download
from robustbench_nas.data.files import FileImages
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading.decoding import Decoder
from robustbench_nas.data.splits import interleaved

_URL = "http://cs231n.stanford.edu/tiny-imagenet-200.zip"
_MD5 = "90528d7ca1a48142e341f4ef8d21d0de"
_IMAGES = {"train": 100_000, "test": 10_000}


class TinyImageNet:
    """200 classes of ImageNet, 64x64: 100,000 to train, and the 10,000 of val/ to test."""

    info = DataInfo(
        name="tiny-imagenet",
        channels=3,
        height=64,
        width=64,
        classes=200,
        mean=(0.4802, 0.4481, 0.3975),
        std=(0.2770, 0.2691, 0.2821),
    )

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / "tiny-imagenet-200"
        with suppress(OSError):  # The names come with the archive.
            self.info = self.info.model_copy(update={"class_names": self._ids()})

    def load(self, split: str) -> Images:
        if not self._folder.exists():
            self._unpack()
        # Many scripts move val/'s images into class folders, so only the files' names are relied on.
        found = (self._folder / ("train" if split == "train" else "val")).rglob("[!.]*.JPEG")
        files = sorted(found, key=lambda file: (len(file.name), file.name))
        hint = f"Delete {self._folder}, then run again to unpack or download it."
        if len(files) != _IMAGES[split]:
            raise InputError(
                f"Tiny ImageNet has {_IMAGES[split]:,} images to {split} on, not {len(files):,}. {hint}"
            )
        try:
            labels = torch.tensor(self._labels(files, split))
        except (OSError, KeyError) as error:
            raise InputError(f"Tiny ImageNet's labels are incomplete ({error}). {hint}") from None
        images = FileImages(files, labels, Decoder(3, self.info.height, self.info.width, None))
        return images.subset(interleaved(labels)) if split == "train" else images

    def _ids(self) -> tuple[str, ...]:
        return tuple(sorted((self._folder / "wnids.txt").read_text(encoding="utf-8").split()))

    def _labels(self, files: list[Path], split: str) -> list[int]:
        """Numbers the classes in the order of their WordNet ids, as torchvision's ImageFolder does."""
        label_of = {name: label for label, name in enumerate(self._ids())}
        if split == "train":
            return [label_of[file.name.partition("_")[0]] for file in files]
        rows = (self._folder / "val" / "val_annotations.txt").read_text(encoding="utf-8").splitlines()
        class_of = dict(row.split()[:2] for row in rows if row.strip())
        return [label_of[class_of[file.name]] for file in files]

    def _unpack(self) -> None:
        """Unpacks the archive. The folder appears whole or not at all."""
        archive = read_or_download(self._folder.with_suffix(".zip"), _URL, _MD5)
        self._folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=self._folder.parent, prefix=".") as scratch:
            zipfile.ZipFile(io.BytesIO(archive)).extractall(scratch)
            with suppress(OSError):  # Another process was first.
                Path(scratch, self._folder.name).rename(self._folder)
