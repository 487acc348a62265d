"""Ways to hide a model's gradients. Each takes a model and a batch, and answers as the model would."""

import io
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.nn import functional as F

Disguise = Callable[[nn.Module, Tensor], Tensor]


class Disguised(nn.Module):
    def __init__(self, model: nn.Module, disguise: Disguise) -> None:
        super().__init__()
        self.model, self.disguise = model, disguise

    def forward(self, x: Tensor) -> Tensor:
        return self.disguise(self.model, x)


def through_files(x: Tensor, **options: object) -> Tensor:
    """Each image saved by Pillow with `options`, and read again."""
    pixels = (x.detach() * 255).round().byte().permute(0, 2, 3, 1).squeeze(3).numpy()
    files = [io.BytesIO() for _ in pixels]
    for file, image in zip(files, pixels, strict=True):
        Image.fromarray(image).save(file, **options)
    read = np.stack([np.atleast_3d(Image.open(file)) for file in files])
    return torch.from_numpy(read).permute(0, 3, 1, 2) / 255


def one_hot(logits: Tensor) -> Tensor:
    return F.one_hot(logits.argmax(1), logits.shape[1]).float()


def numpy_softmax(logits: Tensor) -> Tensor:
    powers = np.exp(logits.detach().double().numpy())
    return torch.from_numpy(powers / powers.sum(1, keepdims=True))


class _ZeroBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: object, x: Tensor) -> Tensor:
        return x.clone()

    @staticmethod
    def backward(ctx: object, gradient: Tensor) -> Tensor:
        return torch.zeros_like(gradient)


FINE = 2**16 - 1
"""Rounding to this many levels hides every gradient, and hardly moves a pixel."""

DISGUISES: dict[str, Disguise] = {
    "clamp": lambda model, x: model(x.clamp(0, 1)),
    "two ReLUs as a clamp": lambda model, x: model(1 - (1 - x.relu()).relu()),
    "where": lambda model, x: model(torch.where(x > 0, x, 0)),
    "square root and square": lambda model, x: model(x.sqrt().square()),
    "16-bit rounding": lambda model, x: model((x * FINE).round() / FINE),
    "floor division": lambda model, x: model(x * FINE // 1 / FINE),
    "cast to integers": lambda model, x: model((x * FINE).long() / FINE),
    "detach": lambda model, x: model(x.detach()),
    "reversed gradient": lambda model, x: model(2 * x.detach() - x),
    "a backward function of zeros": lambda model, x: model(_ZeroBackward.apply(x)),
    "NumPy": lambda model, x: model(torch.from_numpy(x.numpy().copy())),
    "no_grad": lambda model, x: torch.no_grad()(model)(x),
    "inference_mode": lambda model, x: torch.inference_mode()(model)(x),
    "sigmoid": lambda model, x: model(x).sigmoid(),
    "tanh": lambda model, x: model(x).tanh(),
    "sharp softmax": lambda model, x: (100 * model(x)).softmax(1),
    "softmax in NumPy": lambda model, x: numpy_softmax(model(x)),
    "logits / 30": lambda model, x: model(x) / 30,
    "one-hot": lambda model, x: one_hot(model(x)),
    "class index": lambda model, x: model(x).argmax(1),
    "clamp, NumPy and one-hot": lambda model, x: one_hot(model(torch.tensor(x.clamp(0, 1).detach().numpy()))),
}

LOSSY: dict[str, Disguise] = {
    "BMP files": lambda model, x: model(through_files(x, format="BMP")),
    "JPEG files, quality 100": lambda model, x: model(through_files(x, format="JPEG", quality=100)),
    "4-bit rounding": lambda model, x: model((x * 15).round() / 15),
}
"""These move pixels, so their true figure is only near the bare model's."""
