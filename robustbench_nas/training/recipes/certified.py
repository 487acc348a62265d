"""Our own recipe, for the most proved accuracy on MNIST in a given time."""

import math
from typing import Annotated

from pydantic import Field

from robustbench_nas.core.values import Positive
from robustbench_nas.training.recipes.published import Recipe

_IMAGES, _MOST_AN_EPOCH, _BATCH = 750_000, 59_776, 128


def certified_mnist(*, length: Annotated[Positive, Field(le=1000)] = 1.0) -> Recipe:
    """Interval training of a small network that first compares each pixel with three levels."""
    # More time goes partly into width, whose square is the cost of an image.
    growth = max(1, length) ** (1 / 6)
    images = length * _IMAGES / growth**2
    epochs = math.ceil(images / _MOST_AN_EPOCH)
    # Over more steps, the same penalty and rate would silence most units for good.
    l1, lr = 1e-5 / max(1, length), 0.007 / growth**2
    return {
        "source": "rbnas; tuned on held-out training images of MNIST",
        "dataset": "mnist",
        "eps": 0.3,
        "models": [f"interval-net:width={2 * growth:.2g},threshold=true"],
        "defenses": [f"ibp:gce=0.4,l1={l1:.2g}"],
        "train": {
            "optimizer": "adam",
            "lr": float(f"{lr:.2g}"),
            "weight_decay": 0,
            "clip": 10,
            "schedule": "linear",
            "warmup": 0.02,
            "eps_warmup": 0.4,
            "eps_scale": 1.05,
            "average": 0,
            "epochs": epochs,
            "epoch_images": _BATCH * math.ceil(images / epochs / _BATCH),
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
