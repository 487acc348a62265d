"""A block for each combination of the values under `candidates`."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from pydantic import ValidationError

from robustbench_nas.core.errors import InputError, first_reason, suggest
from robustbench_nas.grids.schema import Block
from robustbench_nas.planning.resolving.names import ResolvedBlock, resolve_block
from robustbench_nas.plugins.components import in_a_file
from robustbench_nas.plugins.objects import is_object, label
from robustbench_nas.plugins.options import PluginRef
from robustbench_nas.plugins.registry import Kind
from robustbench_nas.stages.kinds.training import TrainSpec
from robustbench_nas.training.settings import TrainSettings

MOST_CANDIDATES = 100


def candidates_of(resolved: ResolvedBlock) -> dict[str, ResolvedBlock]:
    """By their settings, in words. It is empty if the block has none."""
    block = resolved.block
    if not block.candidates.count or block.is_given:
        return {}
    _check(block)
    found = {}
    for chosen in _combinations(block):
        name = _in_words(chosen)
        try:
            found[name] = resolve_block(_changed(block, chosen), resolved.folder)
        except ValidationError as error:
            raise InputError(f"the candidate {name}: {first_reason(error)}.") from None
        except InputError as error:
            raise InputError(f"the candidate {name}: {error}") from None
    return found


def settings_tried(block: Block) -> list[TrainSettings]:
    return [_train_settings(block, chosen) for chosen in _combinations(block)]


def labels_of(block: Block, trainings: Mapping[str, TrainSpec]) -> tuple[str, ...]:
    """What rbnas chooses may follow a candidate's key, as lr follows batch_size. Its label says so."""
    values = [
        training.settings.model_dump(mode="json", exclude=set(block.candidates.train))
        for training in trainings.values()
    ]
    keys = [key for key in values[0] if any(one[key] != values[0][key] for one in values)]
    return tuple(
        f"{name} (with {_in_words({'train': {key: one[key] for key in keys}})})" if keys else name
        for name, one in zip(trainings, values, strict=True)
    )


def _in_words(chosen: dict[str, dict[str, Any]]) -> str:
    """A key that two parts have goes with its part's name."""
    uses = Counter(key for values in chosen.values() for key in values)
    words = (
        (f"{part}.{key}" if uses[key] > 1 else key, value if isinstance(value, str) else json.dumps(value))
        for part, values in chosen.items()
        for key, value in values.items()
    )
    return ", ".join(map("=".join, words))


def _check(block: Block) -> None:
    candidates = block.candidates
    if candidates.count > MOST_CANDIDATES:
        raise InputError(f"candidates has {candidates.count:,} combinations; the limit is {MOST_CANDIDATES}.")
    if unknown := [key for key in candidates.train if key not in TrainSettings.model_fields]:
        raise InputError(
            f"unknown key 'candidates.train.{unknown[0]}'. {suggest(unknown[0], TrainSettings.model_fields)}"
        )
    if same := {"held_out", "balance"} & candidates.train.keys():
        raise InputError(f"Candidates must be judged alike, so train.{min(same)} takes one value for all.")
    if block.train.held_out == 0:
        raise InputError("train.held_out = 0 leaves no images to compare the candidates on. Raise it.")
    if candidates.model and block.strategies:
        raise InputError("A searched network has no options for candidates.model. Give it rows of its own.")


def _combinations(block: Block) -> Iterator[dict[str, dict[str, Any]]]:
    places = [(part, key) for part, lists in block.candidates for key in lists]
    for values in product(*(getattr(block.candidates, part)[key] for part, key in places)):
        chosen: dict[str, dict[str, Any]] = {part: {} for part, _ in block.candidates}
        for (part, key), value in zip(places, values, strict=True):
            chosen[part][key] = value
        yield chosen


def _changed(block: Block, chosen: dict[str, dict[str, Any]]) -> Block:
    """Options go in through aliases, so that every row keeps its name."""
    aliases: dict[str, Any] = {}
    kinds: dict[Kind, str] = {"defenses": "defense", "models": "model"}
    for kind, part in kinds.items():
        known = getattr(block.aliases, kind)
        names = getattr(block, kind) if chosen[part] else ()
        aliases[kind] = known | {
            name: _with_options(kind, known.get(name, name), chosen[part]) for name in names
        }
    train = _train_settings(block, chosen)
    return block.model_copy(update={"aliases": block.aliases.model_copy(update=aliases), "train": train})


def _train_settings(block: Block, chosen: dict[str, dict[str, Any]]) -> TrainSettings:
    return TrainSettings(**block.train.model_dump(exclude_unset=True) | chosen["train"])


def _with_options(kind: Kind, text: str, options: dict[str, Any]) -> str:
    if is_object(text):
        raise InputError(f"{label(text)} is an object, which takes no options. Name it as file.py:name.")
    has_some = parts["options"] if (parts := in_a_file(kind, text)) else PluginRef.parse(text).written
    written = ",".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in options.items())
    return f"{text}{',' if has_some else ':'}{written}"
