"""Reading a plugin's options, such as `steps=3,step=2/255`, and checking them against its signature."""

import ast
import inspect
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from pydantic import PydanticUserError, TypeAdapter, ValidationError

from robustbench_nas.core.errors import InputError, first_reason, suggest
from robustbench_nas.core.values import parse_number

# A quote opens a text only where a value starts, so that an apostrophe inside a path is a plain character.
_PIECE = re.compile(r"""(?:^|(?<=[=,\[(]))\s*(?:"[^"]*"|'[^']*')|.""", re.DOTALL)
_MOST_BRACKETS = 100
_QUOTED = re.compile(r""""[^"]*"|'[^']*'""")


def split_options(written: str, plugin: str = "") -> dict[str, str]:
    """Each option's value as it was written. A first item without a key is the option `name`."""
    options: dict[str, str] = {}
    if written.count("[") + written.count("(") + written.count("{") > _MOST_BRACKETS:
        raise InputError(f"options may have at most {_MOST_BRACKETS} brackets.")
    for position, item in enumerate(filter(str.strip, _items(written))):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals or key.startswith(('"', "'")):
            if position > 0:
                raise InputError(f"write {item.strip()!r} as OPTION=VALUE, or quote a value that has commas.")
            key, value = "name", item.strip()
        if ":" in key:
            raise InputError(f"commas part the options. Write {plugin}:{written.replace(':', ',')}")
        if key in options:
            raise InputError(f"{key!r} is set twice.")
        if value.startswith(('"', "'")) and not _QUOTED.fullmatch(value):
            raise InputError(f"the quotes in {key}={value} must enclose the whole value.")
        options[key] = value
    return options


def _items(written: str) -> list[str]:
    """`written`, cut at the commas that are outside quotes and brackets."""
    items, depth = [""], 0
    for piece in _PIECE.findall(written):
        if piece == "," and not depth:
            items.append("")
        else:
            depth = max(0, depth + (piece in ("[", "(")) - (piece in ("]", ")")))
            items[-1] += piece
    return items


def quoted(text: str) -> str:
    return f"'{text}'" if '"' in text else f'"{text}"'


def unquoted(written: str) -> str:
    return written[1:-1] if _QUOTED.fullmatch(written) else written


def _literal(written: str) -> Any:
    """The number, truth value, None or list that `written` spells. Anything else is text."""
    if _QUOTED.fullmatch(written):
        return unquoted(written)
    with suppress(ValueError):
        return json.loads(written if '"' in written else written.lower().replace("none", "null"))
    with suppress(ValueError):
        return parse_number(written)
    if written.startswith(("[", "(")):
        with suppress(ValueError, SyntaxError, TypeError):
            return json.loads(json.dumps(ast.literal_eval(written)))
    return written


@dataclass(frozen=True)
class _Option:
    parameter: inspect.Parameter

    @cached_property
    def adapter(self) -> TypeAdapter[Any]:
        annotation = self.parameter.annotation
        if annotation is not self.parameter.empty and not isinstance(annotation, str):
            with suppress(PydanticUserError):  # The annotation is a class that no text could spell.
                return TypeAdapter(annotation)
        return TypeAdapter(Any)

    def is_default(self, stored: Any) -> bool:
        default = self.parameter.default
        if isinstance(default, tuple):
            default = list(default)
        is_plain = isinstance(default, int | float | str | list | None)
        return is_plain and stored == default and isinstance(stored, bool) == isinstance(default, bool)

    def stored(self, *candidates: Any) -> Any:
        """The first of `candidates` that has the option's type, as JSON."""
        for candidate in candidates:
            try:
                return self.adapter.dump_python(self.adapter.validate_python(candidate), mode="json")
            except ValidationError as error:
                reason = first_reason(error)
        raise InputError(f"{self.parameter.name}={candidates[-1]}: {reason}.")


class Options:
    """The options that a plugin takes.

    They are its keyword-only parameters and, if `supplied` says how many arguments rbnas passes, all that
    follow those.
    """

    def __init__(self, plugin: Callable[..., Any], supplied: int | None = None) -> None:
        try:
            signature = inspect.signature(plugin, eval_str=True)
        except NameError:  # An annotation names something that only a type checker imports.
            signature = inspect.signature(plugin)
        parameters = signature.parameters.values()
        self._takes_any = any(item.kind is item.VAR_KEYWORD for item in parameters)
        self._known = {
            item.name: _Option(item)
            for position, item in enumerate(parameters)
            if item.kind is item.KEYWORD_ONLY
            or (item.kind is item.POSITIONAL_OR_KEYWORD and supplied is not None and position >= supplied)
        }

    def settle(self, written: str, plugin: str = "", *, with_defaults: bool) -> dict[str, Any]:
        """The checked options, as JSON values."""
        given = split_options(written, plugin)
        extra = {key: _literal(value) for key, value in given.items() if key not in self._known}
        if extra and not self._takes_any:
            wrong = next(iter(extra))
            if wrong == "name":
                raise InputError(
                    f"write {given[wrong]!r} as OPTION=VALUE. {suggest(given[wrong], self._known)}"
                )
            raise InputError(f"there is no option {wrong!r}. {suggest(wrong, self._known)}")
        settled = {}
        for key, option in self._known.items():
            if key in given:
                settled[key] = option.stored(_literal(given[key]), unquoted(given[key]))
                if not with_defaults and option.is_default(settled[key]):
                    del settled[key]
            elif option.parameter.default is option.parameter.empty:
                raise InputError(f"the option {key!r} is required.")
            elif with_defaults:
                settled[key] = option.stored(option.parameter.default)
        return settled | extra

    def typed(self, stored: Mapping[str, Any]) -> dict[str, Any]:
        """Options are stored as JSON, so a tuple or a path needs its type back."""
        return {
            key: self._known[key].adapter.validate_python(value) if key in self._known else value
            for key, value in stored.items()
        }


class PluginRef(NamedTuple):
    """`NAME[:OPTION=VALUE,...]`, as a user writes it."""

    name: str
    written: str

    @classmethod
    def parse(cls, text: str) -> "PluginRef":
        name, _, written = text.partition(":")
        return cls(name.strip(), written.strip())

    @property
    def options(self) -> dict[str, str]:
        return split_options(self.written)
