"""Loading a checkpoint, in the forms that people save them, strictly and without running code."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from torch import Tensor, nn

from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.models.io.checkpoints import (
    SAVE_THE_WEIGHTS,
    how_to_run_program,
    read_checkpoint,
    split_key,
)
from robustbench_nas.models.io.matching import Match, find_matches, is_counter, listed
from robustbench_nas.models.io.stored_normalisation import (
    StoredNormalisation,
    find_normalisations,
    find_noted_normalisation,
)
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.runtime.torch_internals import with_layout_versions

# Of several sets of weights, the one under these keys is the model itself, and not a copy or a teacher.
_USUAL_KEYS = ("state_dict", "model", "model_state_dict", "net")
log = logging.getLogger("robustbench_nas")


class Mismatch(InputError):
    """The weights don't fit the network, or the model doesn't fit the data."""

    def __init__(self, message: str, classes: int | None = None) -> None:
        super().__init__(message)
        self.classes = classes
        """How many classes the weights are for, if that is what differs."""


@dataclass
class Loaded:
    """What a checkpoint says besides its weights."""

    normalisation: StoredNormalisation | None = None
    """One that the state dict has, so that it was a layer of the saved model."""
    is_our_layout: bool = False
    """Whether the state dict is that of a `Normalized`."""
    noted_normalisation: StoredNormalisation | None = None
    """One that is noted elsewhere in the file, such as among the training's arguments."""
    has_new_head: bool = False
    warnings: list[ResultWarning] = field(default_factory=list)


def load_weights(model: nn.Module, path: Path, channels: int = 1, new_classes: int | None = None) -> Loaded:
    """A `Normalized` model takes its normalisation too if the file has one, and keeps its own otherwise."""
    loaded = fill(model, path, channels, new_classes)
    if isinstance(model, Normalized) and (stored := loaded.normalisation):
        model.mean, model.std = stored.mean.to(model.mean), stored.std.to(model.mean)
    for warning in loaded.warnings:
        log.warning("%s", warning.message)
    return loaded


def fill(model: nn.Module, weights: Path, channels: int = 1, new_classes: int | None = None) -> Loaded:
    """Give the network in `model` every one of its tensors from the file. `weights` may be `FILE:key`.

    With `new_classes`, a last layer for that many stays as it is if the file's is for other classes.
    """
    network = model.model if isinstance(model, Normalized) else model
    file, key = split_key(weights)
    content = read_checkpoint(file)
    matches = find_matches(network, content)
    if not matches:
        raise InputError(
            how_to_run_program(file)
            or f"{file} has no state dict. Python objects in it stay unread, as that could run code. "
            f"{SAVE_THE_WEIGHTS}"
        )
    is_for_others = new_classes is not None and not any(match.fits for match in matches)
    if is_for_others and new_classes:
        matches = [match.with_own_last_layer(new_classes) for match in matches]
    if not (whole := [match for match in matches if match.fits]):
        closest = max(matches, key=lambda match: len(match.state))
        raise _mismatch(closest, list(_unused(closest, [closest])), file)
    # Averaged weights often come without the buffers, which they share with the model.
    parameters = {name for name, _ in network.named_parameters()}
    sets = whole + [
        match
        for match in matches
        if parameters and match.missing and parameters.isdisjoint(match.missing) and not match.misshapen
    ]
    chosen, warnings = _choose(sets, file, key)
    loaded = _account_for_the_rest(chosen, sets, file, channels, is_picked=key is not None)
    loaded.warnings += warnings
    loaded.has_new_head = is_for_others
    loaded.noted_normalisation = find_noted_normalisation(content, channels)
    state = with_layout_versions({**chosen.own, **_usual_first(whole)[0].state, **chosen.state}, chosen.own)
    try:
        network.load_state_dict(state)
    except (RuntimeError, TypeError, KeyError, AttributeError) as error:
        raise Mismatch(f"The weights in {file} cannot be put into this model: {error}") from None
    return loaded


def _choose(sets: list[Match], file: Path, key: str | None) -> tuple[Match, list[ResultWarning]]:
    if key is not None:
        names = [match.name for match in sets]
        exact = [match for match in sets if match.name == key]
        # A key may be the start or the end of a name, such as "ema" for "state_dict.ema".
        sets = exact or [match for match in sets if f".{key}." in f".{match.name}."]
        if not sets:
            raise InputError(f"{file} has no weights for this model under {key!r}. {suggest(key, names)}")
    first, *rest = _usual_first(sets)
    others = [match.name for match in rest if not match.has_same_values(first)]
    if not others:
        return first, []
    sets_found = f"{file} has several sets of weights that fit this model: {listed([first.name, *others])}."
    if not _is_usual(first):
        raise InputError(f"{sets_found} Pick one, as in {file}:{first.name}")
    message = (
        f"{sets_found} The one under {first.name!r} was used. To pick one, give the weights as "
        f"{file}:{others[0]} or {file}:{first.name}"
    )
    return first, [Code.SEVERAL_WEIGHT_SETS(message)]


def _usual_first(sets: list[Match]) -> list[Match]:
    def rank(match: Match) -> tuple[bool, list[int]]:
        if not _is_usual(match):
            return True, []
        return False, [_USUAL_KEYS.index(part) for part in match.name.split(".") if part]

    return sorted(sets, key=rank)


def _is_usual(match: Match) -> bool:
    return match.fits and set(match.name.split(".")) <= {"", *_USUAL_KEYS}


def _unused(match: Match, sets: list[Match]) -> dict[str, Tensor]:
    """The tensors beside those of `match` that belong to none of `sets`, and are no counters."""
    taken = {key for other in sets if other.place == match.place for key in other.key_of.values()}
    return {
        key: value
        for key, value in match.entries.items()
        if isinstance(value, Tensor) and key not in taken and not is_counter(key, value)
    }


def _account_for_the_rest(
    match: Match, sets: list[Match], file: Path, channels: int, is_picked: bool
) -> Loaded:
    """A tensor that the network has no place for may have shaped the saved model's answers."""
    unused = _unused(match, sets)
    loaded = Loaded()
    pairs = find_normalisations(unused, channels)
    if pairs and all(pair.agrees_with(pairs[0]) for pair in pairs):
        loaded.normalisation = pairs[0]
        loaded.is_our_layout = pairs[0].keys == ("mean", "std") and match.prefix == "model."
        unused = {key: value for key, value in unused.items() if all(key not in pair.keys for pair in pairs)}
    layers = [
        key
        for key, value in unused.items()
        if key.startswith(match.prefix)
        and (key.endswith(("weight", "bias")) or (value.is_floating_point() and value.numel() > 1))
    ]
    if layers:
        raise _mismatch(match, list(unused), file)
    if is_picked:
        unused = {key: value for key, value in unused.items() if key.startswith(match.prefix)}
    if beside := [
        key for key, value in unused.items() if value.ndim > 1 and not key.startswith(match.prefix)
    ]:
        raise Mismatch(
            f"{file} has this model's weights under {match.name!r}, beside layers that the model lacks: "
            f"{listed(beside)}. If they play no part in its answers, give the weights as {file}:{match.name}"
        )
    if unused:
        message = (
            f"{file} has values that this model has no place for: {listed(list(unused))}. If the saved model "
            "used them in its answers, this is another model."
        )
        loaded.warnings.append(Code.UNUSED_WEIGHTS(message))
    return loaded


def _mismatch(match: Match, unused: list[str], file: Path) -> Mismatch:
    last = next(reversed(list(match.own)), "")
    saved = match.state[last] if last in match.misshapen else None
    reasons = f"{match.differences(unused)} {how_to_run_program(file)}".rstrip()
    return Mismatch(
        f"The weights in {file} are not this model's. {reasons}",
        len(saved) if isinstance(saved, Tensor) and saved.ndim else None,
    )
