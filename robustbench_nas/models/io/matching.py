"""Finding a network's weights in a checkpoint, under whichever keys and prefix they were saved."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from robustbench_nas.models.io.checkpoints import Place, containers

_SHOWN = 3
_COUNTING_WORDS = re.compile(r"total|count|num|step|epoch|iter|update|(^|_)n_")
# What DataParallel, torch.compile and torch's other wrappers add, to a whole model or to a part.
_WRAPPER = re.compile(r"(?<![^.])(module|_orig_mod|_\w+_wrapped_module)\.")


@dataclass(frozen=True, eq=False)
class Match:
    """One way to read a part of a checkpoint as a network's state dict."""

    own: Mapping[str, Any]
    """The network's state dict."""
    place: Place
    prefix: str
    entries: Mapping[str, Any]
    """All that the dict at `place` holds."""
    key_of: Mapping[str, str]
    """For each of the network's names, its key among `entries`."""

    @property
    def name(self) -> str:
        """What a user writes after `FILE:` to pick it."""
        return ".".join(filter(None, (*self.place, self.prefix.rstrip("._/")))) or "."

    @cached_property
    def state(self) -> dict[str, Any]:
        return {name: self.entries[key] for name, key in self.key_of.items() if key in self.entries}

    @cached_property
    def missing(self) -> list[str]:
        """Old checkpoints lack batch norm's counter, on which no output depends."""
        return [name for name in self.own if name not in self.state and not is_counter(name, self.own[name])]

    @cached_property
    def misshapen(self) -> list[str]:
        return [name for name, value in self.state.items() if _shape(value) != _shape(self.own[name])]

    @property
    def fits(self) -> bool:
        return bool(self.state) and not self.missing and not self.misshapen

    def with_own_last_layer(self, classes: int) -> "Match":
        """With the network's own last layer, if the file's is for other classes or is missing."""
        head = next(reversed(list(self.own)), "").rpartition(".")[0]
        new = [*self.misshapen, *(name for name in self.missing if head and name.rpartition(".")[0] == head)]
        for name in new:
            own, saved = _shape(self.own[name]), _shape(self.state.get(name, self.own[name]))
            if not (self.state and own and saved and own[1:] == saved[1:] and max(2, own[0]) == classes):
                return self
        return replace(self, entries={**self.entries, **{self.key_of[name]: self.own[name] for name in new}})

    def has_same_values(self, other: "Match") -> bool:
        return all(
            torch.equal(value, other.state[name])
            for name, value in self.state.items()
            if isinstance(value, Tensor) and name in other.state and not is_counter(name, value)
        )

    def differences(self, unused: Iterable[str]) -> str:
        shapes = (
            f"{name} (file {_shape(self.state[name])}, model {_shape(self.own[name])})"
            for name in self.misshapen
        )
        lists = {
            "Missing from the file": self.missing,
            "Not in the model": sorted(unused),
            "Of another shape": list(shapes),
        }
        return " ".join(f"{title}: {listed(names)}." for title, names in lists.items() if names)


def find_matches(network: nn.Module, content: Any) -> list[Match]:
    """Those that fit and those that don't, the outer ones first."""
    own = network.state_dict()
    parameters = {name: value.shape for name, value in network.named_parameters()}
    plain = {name: _WRAPPER.sub("", name) for name in own}
    matches: list[Match] = []
    for place, entries in containers(content):
        if not isinstance(entries, Mapping):
            # Libraries that average weights keep them as a list.
            is_parameters = list(map(_shape, entries)) == list(parameters.values())
            entries = dict(zip(parameters, entries, strict=True)) if is_parameters else {}
        if any(isinstance(value, Tensor) for value in entries.values()):
            matches += _matches_in(own, plain, place, entries)
    return matches


def is_counter(name: str, value: Any) -> bool:
    """One whole number, which its type or its name shows to be a count."""
    if not isinstance(value, Tensor) or value.numel() != 1 or value.is_quantized:
        return False
    is_named_so = _COUNTING_WORDS.search(name.rpartition(".")[2].lower())
    return not value.is_floating_point() or bool(is_named_so and value == value.round())


def listed(names: list[str]) -> str:
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return ", ".join(names[:_SHOWN]) + more


def _matches_in(
    own: Mapping[str, Any], plain: dict[str, str], place: Place, saved: Mapping[str, Any]
) -> Iterator[Match]:
    """`plain` has each of the network's names without its wrappers."""
    entries = {_WRAPPER.sub("", key): value for key, value in saved.items()}
    if len(entries) < len(saved) or len(set(plain.values())) < len(own):  # The words tell two tensors apart.
        plain, entries = {name: name for name in own}, dict(saved)
    for names in _without_own_prefixes(plain):
        ends = [*list(names.values())[:1], *list(names.values())[-1:]]
        prefixes = {key.removesuffix(end): None for key in entries for end in ends if key.endswith(end)}
        found = [
            Match(own, place, prefix, entries, {name: prefix + end for name, end in names.items()})
            for prefix in sorted({"": None} | prefixes, key=len)
        ]
        yield from found
        if any(match.fits for match in found):
            return


def _without_own_prefixes(names: dict[str, str]) -> Iterator[dict[str, str]]:
    """The network may itself be a wrapper around the one that was saved."""
    yield names
    while (
        all(name.count(".") > 1 for name in names.values())
        and len({name.partition(".")[0] for name in names.values()}) == 1
    ):
        names = {name: plain.partition(".")[2] for name, plain in names.items()}
        yield names


def _shape(value: Any) -> tuple[int, ...] | None:
    return tuple(value.shape) if isinstance(value, Tensor) else None
