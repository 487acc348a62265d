"""Restricted ImageNet (Tsipras et al. 2019): nine kinds of animal, each a range of ImageNet's classes."""

from pathlib import Path
from typing import Annotated

from pydantic import Field

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import user_path
from robustbench_nas.data.reading.described import Reading
from robustbench_nas.data.reading.folders import ImageFolder, Side, TestFraction


def restricted_imagenet(
    data_dir: Path,
    *,
    folder: Annotated[str, Field(min_length=1)] = "imagenet",
    size: Side = 224,
    test_share: TestFraction | None = None,
) -> ImageFolder:
    """Read from your own copy of ImageNet: `folder` in the data folder, or an absolute path."""
    path = user_path(folder, data_dir)
    if not path.is_dir():
        raise InputError(
            f"ImageNet cannot be downloaded, and {path} is not a folder. Put train/ and val/ there, with a "
            "folder for each WordNet id, or name their place: restricted-imagenet:folder=PATH."
        )
    dataset = ImageFolder(path, size=size, channels=3, labels="restricted", test_share=test_share)
    name = "restricted-imagenet" if test_share is None else f"restricted {path.name}"
    dataset.info = dataset.info.model_copy(update={"name": name})
    dataset.reading = Reading(dataset.reading.warnings)  # A folder's hints name options that this lacks.
    return dataset
