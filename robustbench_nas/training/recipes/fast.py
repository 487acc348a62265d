"""Our own recipe, for the most robustness in a given time."""

import math
from typing import Annotated

from pydantic import Field

from robustbench_nas.core.values import Positive
from robustbench_nas.training.recipes.published import Recipe

_IMAGES = 312_000
_FIXED_COST = 18_000  # Reading the data and the checks take as long as training on this many images.
_MOST_AN_EPOCH = 49_792  # Whole batches, of the images that CIFAR-10 has beside the held-out ones.
_BATCH = 128
_LONG = 4  # From this length on, the network is wider, and sees cropped images.
_WIDE_COST = 1.8


def fast(*, length: Annotated[Positive, Field(le=1000)] = 1.0) -> Recipe:
    """One-step training of a small network with Muon. Its time is in proportion to `length`."""
    is_long = length >= _LONG
    images = max(length * _IMAGES - _FIXED_COST, length * _IMAGES / 2) / (_WIDE_COST if is_long else 1)
    epochs = math.ceil(images / _MOST_AN_EPOCH)
    return {
        "source": "rbnas; tuned on held-out training images of CIFAR-10",
        "dataset": "cifar10",
        "eps": 0.031,
        "models": ["fastnet:width=1.5" if is_long else "fastnet"],
        # A long training has clean accuracy to spare, and trades more of it for robustness.
        "defenses": ["fgsm-rs:gce=0.55" if is_long else "fgsm-rs:gce=0.3"],
        "train": {
            "optimizer": "muon",
            "lr": 0.08,
            "momentum": 0.8,
            "weight_decay": 0,
            "clip": 0,
            "schedule": "linear",
            "warmup": 0.05,
            "eps_warmup": 0.1,
            "eps_scale": 1,
            "average": 0,
            "epochs": epochs,
            "epoch_images": _BATCH * math.ceil(images / epochs / _BATCH),
            "batch_size": _BATCH,
            "flip": True,
            "pad": 2 if is_long else 0,
            "held_out": 128,
            "check_steps": 3,
            "keep": "last",
            "precision": "auto",
        },
    }
