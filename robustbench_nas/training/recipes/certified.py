"""Our own recipe, for the most proved accuracy on MNIST in a given time."""

import math
from typing import Annotated

from pydantic import Field

from robustbench_nas.core.values import Positive
from robustbench_nas.training.recipes.published import Recipe

_IMAGES, _MOST_AN_EPOCH, _BATCH = 360_000, 59_776, 128


def certified_mnist(*, length: Annotated[Positive, Field(le=1000)] = 1.0) -> Recipe:
    """Interval training of a small network that first compares each pixel with three levels."""
    epochs = math.ceil(length * _IMAGES / _MOST_AN_EPOCH)
    return {
        "source": "rbnas; tuned on held-out training images of MNIST",
        "dataset": "mnist",
        "eps": 0.3,
        "models": ["interval-net:width=1.5,threshold=true"],
        "defenses": ["ibp"],
        "train": {
            "optimizer": "adam",
            "lr": 0.015,
            "weight_decay": 0,
            "clip": 10,
            "schedule": "linear",
            "warmup": 0.02,
            "eps_warmup": 0.4,
            "eps_scale": 1.05,
            "average": 0,
            "epochs": epochs,
            "epoch_images": _BATCH * math.ceil(length * _IMAGES / epochs / _BATCH),
            "batch_size": _BATCH,
            "flip": False,
            "pad": 0,
            "held_out": 128,
            "check_steps": 1,
            "keep": "last",
            "recover": False,
            "precision": "auto",
        },
    }
