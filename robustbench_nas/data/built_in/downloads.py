"""MNIST, Fashion-MNIST, CIFAR and SVHN, with torchvision's sources, checksums and folder layout.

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
from robustbench_nas.data.built_in import class_names
from robustbench_nas.data.built_in.fetching import download, read_checked, read_or_download
from robustbench_nas.data.images import Images, TensorImages
from robustbench_nas.store.atomic import write_atomically


class MNIST:
    """Handwritten digits, 28x28: 60,000 to train and 10,000 to test."""

    info = DataInfo(
        name="mnist",
        channels=1,
        height=28,
        width=28,
        classes=10,
        mean=(0.1307,),
        std=(0.3081,),
        class_names=class_names.DIGITS,
    )
    _torchvision_name = "MNIST"

    def __init__(self, data_dir: Path) -> None:
        self._folder = data_dir / self._torchvision_name / "raw"

    def load(self, split: str) -> Images:
        prefix = "train" if split == "train" else "t10k"
        pixels = self._read(f"{prefix}-images-idx3-ubyte.gz", header=16)
        labels = self._read(f"{prefix}-labels-idx1-ubyte.gz", header=8)
        return TensorImages(pixels.view(-1, 1, self.info.height, self.info.width), labels)

    def _read(self, name: str, header: int) -> Tensor:
        from torchvision import datasets  # It takes seconds to import.

        source = getattr(datasets, self._torchvision_name)
        path, md5 = self._folder / name, dict(source.resources)[name]
        if not path.exists():
            download([mirror + name for mirror in source.mirrors], md5, path)
        content = gzip.decompress(read_checked(path, md5))
        return torch.from_numpy(np.frombuffer(content, np.uint8, offset=header).copy())


class FashionMNIST(MNIST):
    """Clothes, 28x28: 60,000 to train and 10,000 to test."""

    info = MNIST.info.model_copy(
        update={
            "name": "fashion-mnist",
            "mean": (0.2860,),
            "std": (0.3530,),
            "class_names": class_names.FASHION,
        }
    )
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
        class_names=class_names.CIFAR10,
    )
    _torchvision_name = "CIFAR10"

    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir

    def load(self, split: str) -> Images:
        from torchvision import datasets  # It takes seconds to import.

        source = getattr(datasets, self._torchvision_name)
        checksums = dict(
            [*source.train_list, *source.test_list, (source.meta["filename"], source.meta["md5"])]
        )
        folder = self._root / source.base_folder
        if missing := [name for name in checksums if not (folder / name).exists()]:
            _unpack(
                read_or_download(self._root / source.filename, source.url, source.tgz_md5), missing, folder
            )
        try:
            # The files are pickles. torchvision compares each checksum before it opens one.
            loaded = source(self._root, train=split == "train")
        except RuntimeError:
            # torchvision doesn't say which file failed its checksum.
            for name, md5 in checksums.items():
                read_checked(folder / name, md5)
            raise
        return TensorImages(torch.from_numpy(loaded.data).permute(0, 3, 1, 2), torch.tensor(loaded.targets))


class CIFAR100(CIFAR10):
    """Colour photographs of 100 classes, 32x32: 50,000 to train and 10,000 to test."""

    info = CIFAR10.info.model_copy(
        update={
            "name": "cifar100",
            "classes": 100,
            "mean": (0.5071, 0.4865, 0.4409),
            "std": (0.2673, 0.2564, 0.2762),
            "class_names": class_names.CIFAR100,
        }
    )
    _torchvision_name = "CIFAR100"


class SVHN:
    """House numbers, 32x32: 73,257 to train and 26,032 to test."""

    info = CIFAR10.info.model_copy(
        update={
            "name": "svhn",
            "mean": (0.4377, 0.4438, 0.4728),
            "std": (0.1980, 0.2010, 0.1970),
            "class_names": class_names.DIGITS,
        }
    )

    def __init__(self, data_dir: Path) -> None:
        self._root = data_dir

    def load(self, split: str) -> Images:
        from scipy.io import loadmat
        from torchvision import datasets  # It takes seconds to import.

        url, name, md5 = datasets.SVHN.split_list[split]
        path = self._root / name
        if not path.exists():
            download([url], md5, path)
        arrays = loadmat(io.BytesIO(read_checked(path, md5)))
        # The file calls the digit 0 class 10.
        labels = torch.from_numpy(arrays["y"].astype(np.int64)).flatten() % 10
        return TensorImages(torch.from_numpy(arrays["X"]).permute(3, 2, 0, 1), labels)


def _unpack(archive: bytes, names: list[str], folder: Path) -> None:
    with tarfile.open(fileobj=io.BytesIO(archive)) as members:
        for member in members:
            name = Path(member.name).name
            if name in names and (file := members.extractfile(member)):
                write_atomically(folder / name, file.read())
