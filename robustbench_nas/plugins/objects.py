"""Letting a Python object stand wherever a plugin's name does."""

import itertools
import re
import uuid
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.plugins.fingerprints import fingerprint
from robustbench_nas.plugins.registry import KINDS, Kind, singular

_FORM = re.compile(r"<(?P<label>\w+)(#\d+)?>")
_UNREPEATABLE = "unrepeatable "
_numbers = itertools.count(1)


class _Handle(str):
    """A text that stands for an object. The object can be found for as long as the text is kept."""

    value: Any
    version: str


_handles: WeakValueDictionary[str, _Handle] = WeakValueDictionary()


def named(kind: Kind, value: Any, *, stored: bool = False, number: int = 1) -> str:
    """A text for `value` that `resolve` takes. A text is its own name.

    Results that are `stored` are keyed by the object's fingerprint. Any other object gets a version that
    nothing else ever has, so no result is found for it. `number` tells objects of one name apart in tables.
    """
    if isinstance(value, str):
        return value
    if (KINDS[kind].returns or kind == "ops") and not (callable(value) or hasattr(value, "rung_sizes")):
        raise InputError(f"The {singular(kind)} must be a name or something to call, not {value!r:.60}.")
    handle = _Handle(f"<{name_of(value)}{f'_{number}' * (number > 1)}#{next(_numbers)}>")
    handle.value = value
    handle.version = (stored and fingerprint(value)) or _UNREPEATABLE + uuid.uuid4().hex
    _handles[handle[:]] = handle
    return handle


def is_object(text: str) -> bool:
    return _FORM.fullmatch(text) is not None


def label(text: str) -> str:
    """What to call the plugin that `text` names."""
    return match["label"] if (match := _FORM.fullmatch(text)) else text


def without_numbers(text: str) -> str:
    """`text`, with each object in it called as it would be in any other call."""
    return _FORM.sub(r"<\g<label>>", text)


def component_of(text: str) -> Component:
    return Component(name=f"<{name_of(value_of(text))}>", version=_handle(text).version, path=text[:])


def value_of(text: str) -> Any:
    return _handle(text).value


def is_repeatable(text: str) -> bool:
    return not _handle(text).version.startswith(_UNREPEATABLE)


def _handle(text: str) -> _Handle:
    if (handle := _handles.get(text)) is None:
        raise InputError(
            f"{label(text)} was a Python object of another call. Pass it again, or put it in a file and name "
            "it as file.py:name."
        )
    return handle


def name_of(value: Any) -> str:
    inner = value.func if isinstance(value, partial) else value
    return re.sub(r"\W", "", str(getattr(inner, "__name__", ""))) or type(inner).__name__
