"""What a training reads: its examples, weights to start from, and extra images."""

from pathlib import Path
from typing import TypedDict

from robustbench_nas.core.component import UsedFile
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.digests import file_digest
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import user_path
from robustbench_nas.data.datasets import load_split, open_dataset
from robustbench_nas.data.overlap import rows_not_in
from robustbench_nas.data.reading.extra_images import ExtraImages
from robustbench_nas.models.io.checkpoints import split_key
from robustbench_nas.stages.inputs import open_data
from robustbench_nas.stages.specs import DataRef
from robustbench_nas.training.loop.curves import check_tensorboard
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.settings import TrainSettings


def open_examples(data: DataRef, data_dir: Path | None) -> tuple[DataInfo, Examples]:
    """The images of `data`, with the rows that they had before any test image was left out."""
    info, images = open_data(data, data_dir)
    if not data.without_test_images:
        return info, Examples.of(images)
    whole, test = (
        load_split(open_dataset(data.dataset, data_dir), split, None) for split in ("train", "test")
    )
    return info, Examples.of(images)._replace(rows=rows_not_in(test, whole))


class TrainingFiles(TypedDict):
    start_from: UsedFile | None
    extra_images: UsedFile | None


def training_files(settings: TrainSettings, info: DataInfo, base: Path) -> TrainingFiles:
    """These fields of a `TrainSpec`, for the paths in `settings`, which start from the folder `base`.

    Each file is named for its role, so that renaming it changes no key.
    """
    check_tensorboard(settings)
    files = TrainingFiles(start_from=None, extra_images=None)
    if settings.start_from:
        path = user_path(settings.start_from, base).resolve()
        files["start_from"] = UsedFile(name="weights", path=str(path), digest=_weights_digest(path))
    if settings.extra_images:
        path = user_path(settings.extra_images, base).resolve()
        files["extra_images"] = UsedFile(
            name="images", path=str(path), digest=ExtraImages(path, info).digest()
        )
    return files


def check_weights_unchanged(file: UsedFile) -> None:
    _check_unchanged(file, _weights_digest(Path(str(file.path))))


def open_extra_images(file: UsedFile, info: DataInfo) -> ExtraImages:
    images = ExtraImages(Path(str(file.path)), info)
    _check_unchanged(file, images.digest())
    return images


def _weights_digest(path: Path) -> str:
    file, key = split_key(path)
    try:
        return file_digest(file) + (f":{key}" if key else "")
    except OSError as error:
        raise InputError(f"Cannot read the weights to start from, {path}: {error.strerror}.") from None


def _check_unchanged(file: UsedFile, digest: str) -> None:
    if digest != file.digest:
        raise InputError(f"{file.path} changed after the run was planned. Run it again.")
