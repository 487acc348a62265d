"""Further training images, such as generated ones, in an .npz that may be far larger than the memory."""

import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import DiskFullError, InputError, explaining_full_disk
from robustbench_nas.core.values import digest
from robustbench_nas.data.images import Images, as_floats
from robustbench_nas.data.overlap import rows_not_in

# A member's data follows these 30 bytes, and a name and a note whose lengths they end with.
_ZIP_MEMBER_HEADER = struct.Struct("<26xHH")


class _Array(NamedTuple):
    member: zipfile.ZipInfo
    shape: tuple[int, ...]
    fortran_order: bool
    dtype: np.dtype
    header_bytes: int


class ExtraImages:
    """The arrays `image` (uint8, N x height x width x channels) and `label`, mapped from the disk."""

    def __init__(self, path: Path, info: DataInfo) -> None:
        self._path, self._info = path, info
        with self._archive() as archive:
            self._image, self._label = (self._described(archive, name) for name in ("image", "label"))
        self._kept: Tensor | None = None
        self.left_out = 0
        self._check_shapes()

    def __len__(self) -> int:
        return self._image.shape[0] if self._kept is None else len(self._kept)

    def leave_out(self, test: Images) -> None:
        """Drops the images that are in `test` too. It reads the whole file."""
        count, kept = len(self), rows_not_in(test, self)
        if not len(kept):
            raise InputError(f"Every image in {self._path} is a test image. Give other extra images.")
        self.left_out = count - len(kept)
        self._kept = kept if self.left_out else None

    def digest(self) -> str:
        """Hashes the archive's own checksums, since hashing 150 GB would stall every plan."""
        return digest([(array.member.CRC, array.shape) for array in (self._image, self._label)])

    def labels_at(self, rows: Tensor) -> Tensor:
        labels = torch.from_numpy(self._labels[self._in_the_file(rows)].astype(np.int64).reshape(-1))
        if len(wrong := labels[(labels < 0) | (labels >= self._info.classes)]):
            raise InputError(
                f"{self._path} has the label {int(wrong[0])}, but those of {self._info.name} run from 0 to "
                f"{self._info.classes - 1}. Give extra images of the same classes."
            )
        return labels

    def batch(self, rows: Tensor, device: torch.device | str) -> Tensor:
        pixels = torch.from_numpy(self._pixels[self._in_the_file(rows)])
        pixels = pixels.reshape(len(rows), self._info.height, self._info.width, self._info.channels)
        return as_floats(pixels.permute(0, 3, 1, 2).contiguous().to(device))

    def _in_the_file(self, rows: Tensor) -> np.ndarray:
        return (rows if self._kept is None else self._kept[rows]).numpy()

    @cached_property
    def _pixels(self) -> np.ndarray:
        return self._mapped(self._image)

    @cached_property
    def _labels(self) -> np.ndarray:
        return self._mapped(self._label)

    @contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self._path) as archive:
                yield archive
        except (InputError, DiskFullError):
            raise
        except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(
                f"Cannot read the extra images in {self._path} ({error}). "
                "Save them with numpy.savez(FILE, image=pixels, label=labels)."
            ) from None

    def _described(self, archive: zipfile.ZipFile, name: str) -> _Array:
        if f"{name}.npy" not in archive.namelist():
            found = ", ".join(Path(member).stem for member in archive.namelist()) or "nothing"
            raise InputError(f"{self._path} holds {found}. Extra images need the arrays image and label.")
        member = archive.getinfo(f"{name}.npy")
        with archive.open(member) as file:
            read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            return _Array(member, *read(file), file.tell())

    def _check_shapes(self) -> None:
        info, image, label = self._info, self._image, self._label
        wanted = (info.height, info.width, info.channels)
        if image.dtype != np.uint8 or wanted not in (image.shape[1:], (*image.shape[1:], 1)) or not len(self):
            raise InputError(
                f"In {self._path}, image is {image.dtype} of shape {image.shape}. "
                f"For {info.name} it must be one or more uint8 images of shape {wanted}."
            )
        if label.dtype.kind not in "iu" or label.shape not in ((len(self),), (len(self), 1)):
            raise InputError(
                f"In {self._path}, label is {label.dtype} of shape {label.shape}. "
                f"It must hold one whole number for each of the {len(self):,} images."
            )

    def _mapped(self, array: _Array) -> np.ndarray:
        with self._archive() as archive, self._unpacked(archive, array.member) as file:
            offset, order = file.tell() + array.header_bytes, "F" if array.fortran_order else "C"
            return np.memmap(file, array.dtype, "r", offset, array.shape, order)  # type: ignore[call-overload]

    @contextmanager
    def _unpacked(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Iterator[IO[bytes]]:
        """Gives a file on disk, at the position where the member's bytes start."""
        if member.compress_type == zipfile.ZIP_STORED:
            with self._path.open("rb") as file:
                file.seek(member.header_offset)
                file.seek(sum(_ZIP_MEMBER_HEADER.unpack(file.read(_ZIP_MEMBER_HEADER.size))), 1)
                yield file
        else:
            place = f"{tempfile.gettempdir()}, which TMPDIR sets"
            with (
                explaining_full_disk(place),
                tempfile.TemporaryFile() as copy,
                archive.open(member) as packed,
            ):
                shutil.copyfileobj(packed, copy)
                copy.seek(0)
                yield copy
