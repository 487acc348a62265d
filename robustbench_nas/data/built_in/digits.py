"""scikit-learn's 8x8 digits, which need no download."""

from functools import cache
from pathlib import Path

import torch

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.data.built_in.class_names import DIGITS
from robustbench_nas.data.images import Images, TensorImages
from robustbench_nas.data.splits import hold_out

_TEST_IMAGES = 397
_WHITE = 16


class Digits:
    """scikit-learn's 8x8 digits: 1,400 to train and 397 to test. No download."""

    info = DataInfo(
        name="digits",
        channels=1,
        height=8,
        width=8,
        classes=10,
        mean=(0.305,),
        std=(0.376,),
        class_names=DIGITS,
    )

    def __init__(self, data_dir: Path) -> None:
        pass

    def load(self, split: str) -> Images:
        train, test = hold_out(_all_images(), _TEST_IMAGES, seed=0)
        return train if split == "train" else test


@cache
def _all_images() -> Images:
    from sklearn.datasets import load_digits  # It takes a second to import.

    digits = load_digits()
    pixels = (torch.from_numpy(digits.images)[:, None] * 255 / _WHITE).round().to(torch.uint8)
    return TensorImages(pixels, torch.from_numpy(digits.target))
