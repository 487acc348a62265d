"""MNIST, Fashion-MNIST and CIFAR-10, with torchvision's sources, checksums and folder layout.

torchvision's own download unpacks into the data folder, which may be read-only, and leaves partial files.
"""

import gzip
import io
import tarfile
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.data.fetching import download, read_checked
from robustbench_nas.data.images import Images, TensorImages
from robustbench_nas.store.atomic import write_atomically


class MNIST:
    """Handwritten digits, 28x28: 60,000 to train and 10,000 to test."""

    info = DataInfo(name="mnist", channels=1, height=28, width=28, classes=10, mean=(0.1307,), std=(0.3081,))
    _torchvision_name = "MNIST"

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / self._torchvision_name / "raw"

    def load(self, split: str) -> Images:
        prefix = "train" if split == "train" else "t10k"
        pixels = self._read(f"{prefix}-images-idx3-ubyte.gz", header=16)
        labels = self._read(f"{prefix}-labels-idx1-ubyte.gz", header=8)
        return TensorImages(pixels.view(-1, 1, self.info.height, self.info.width), labels)

    def _read(self, name: str, header: int) -> Tensor:
        from torchvision import datasets  # takes seconds to import

        source = getattr(datasets, self._torchvision_name)
        path, md5 = self._folder / name, dict(source.resources)[name]
        if not path.exists():
            write_atomically(path, download([mirror + name for mirror in source.mirrors], md5, path))
        content = gzip.decompress(read_checked(path, md5))
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())


class FashionMNIST(MNIST):
    """Clothes, 28x28: 60,000 to train and 10,000 to test."""

    info = MNIST.info.model_copy(update={"name": "fashion-mnist", "mean": (0.2860,), "std": (0.3530,)})
    _torchvision_name = "FashionMNIST"


class CIFAR10:
    """Colour photographs, 32x32: 50,000 to train and 10,000 to test."""

    info = DataInfo(
        name="cifar10",
        channels=3,
        height=32,
        width=32,
        classes=10,
        mean=(0.4914, 0.4822, 0.4465),
        std=(0.2470, 0.2435, 0.2616),
    )

    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir

    def load(self, split: str) -> Images:
        from torchvision.datasets import CIFAR10 as source  # takes seconds to import

        checksums = dict(
            [*source.train_list, *source.test_list, (source.meta["filename"], source.meta["md5"])]
        )
        folder = self._root / source.base_folder
        if missing := [name for name in checksums if not (folder / name).exists()]:
            path = self._root / source.filename
            md5 = source.tgz_md5
            _unpack(
                read_checked(path, md5) if path.exists() else download([source.url], md5, path),
                missing,
                folder,
            )
        try:
            loaded = source(self._root, train=split == "train")
        except RuntimeError:
            # torchvision doesn't say which file failed its checksum.
            for name, md5 in checksums.items():
                read_checked(folder / name, md5)
            raise
        return TensorImages(torch.from_numpy(loaded.data).permute(0, 3, 1, 2), torch.tensor(loaded.targets))


def _unpack(archive: bytes, names: list[str], folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        for member in members:
            name = Path(member.name).name
            if name in names and (file := members.extractfile(member)):
                write_atomically(folder / name, file.read())
