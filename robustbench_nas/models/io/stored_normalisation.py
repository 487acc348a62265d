"""The mean and std of the images, where a checkpoint keeps them beside its weights."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from robustbench_nas.models.io.checkpoints import containers

_MEAN = re.compile(r"(?<![a-z])(mean|mu)(?=s?(?![a-z]))", re.IGNORECASE)
_STD_WORDS = ("std", "sigma", "sd", "stdev", "stddev")
_ABOUT_IMAGES = re.compile(
    r"(^|(args|config|cfg|param|meta)\w* )mean$|norm|data|image|img|input|pixel|preproc"
)
_USUAL_CHANNELS = (1, 2, 3, 4)


@dataclass(frozen=True)
class StoredNormalisation:
    keys: tuple[str, str]
    mean: Tensor
    std: Tensor
    """Both are for pixels in [0, 1], and have the shape (channels, 1, 1)."""
    was_for_bytes: bool

    def agrees_with(self, other: "StoredNormalisation") -> bool:
        return torch.equal(self.mean, other.mean) and torch.equal(self.std, other.std)


def find_normalisations(entries: Mapping[str, Any], channels: int) -> list[StoredNormalisation]:
    """Pairs of keys that differ only in the words for mean and std, and hold a number for each channel."""
    by_lower_case = {key.lower(): key for key in entries}
    found = []
    for key in filter(_MEAN.search, entries):
        partners = (by_lower_case.get(_MEAN.sub(word, key).lower()) for word in _STD_WORDS)
        if partner := next(filter(None, partners), None):
            mean, std = _per_channel(entries[key], channels), _per_channel(entries[partner], channels)
            if mean is not None and std is not None and std.min() > 0:
                was_for_bytes = bool(mean.max() > 1 or std.max() > 1)
                scale = 255 if was_for_bytes else 1
                found.append(StoredNormalisation((key, partner), mean / scale, std / scale, was_for_bytes))
    return found


def find_noted_normalisation(content: Any, channels: int) -> StoredNormalisation | None:
    """One that is anywhere in a checkpoint. Results have means too, so its keys must point to images."""
    pairs = [
        pair
        for place, entries in containers(content)
        if isinstance(entries, Mapping)
        for pair in find_normalisations(entries, channels)
        if "." not in pair.keys[0] and _ABOUT_IMAGES.search(" ".join((*place, pair.keys[0])).lower())
    ]
    return pairs[0] if pairs and all(pair.agrees_with(pairs[0]) for pair in pairs) else None


def _per_channel(value: Any, channels: int) -> Tensor | None:
    try:
        numbers = torch.as_tensor(value, dtype=torch.float32).detach()
    except (TypeError, ValueError, RuntimeError):
        return None
    is_per_channel = numbers.numel() in (*_USUAL_CHANNELS, channels) and numbers.abs().max() <= 255
    return numbers.reshape(-1, 1, 1).clone() if is_per_channel else None
