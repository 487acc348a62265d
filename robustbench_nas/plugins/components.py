"""From text such as "pgd:steps=20" to a configured plugin.

A plugin is a callable. rbnas supplies its positional arguments; its keyword-only arguments are the
options that users set, checked against their annotations.
"""

import inspect
import json
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from pydantic import TypeAdapter, ValidationError

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError, first_reason, suggest
from robustbench_nas.core.values import parse_number
from robustbench_nas.plugins.registry import Kind, find, singular


def resolve(kind: Kind, text: str) -> Component:
    """Check `NAME[:OPTION=VALUE,...]` and fill in the defaults. "timm:x" is short for "timm:name=x"."""
    if not isinstance(text, str):
        raise InputError(f"Name the {singular(kind)} with a string, not {text!r}.")
    name, _, written = (part.strip() for part in text.partition(":"))
    plugin = find(kind, name)
    factory = plugin.load()
    try:
        options = _settle(factory, split_options(written))
    except InputError as error:
        raise InputError(f"In the {singular(kind)} {text!r}: {error}") from None
    version = str(getattr(factory, "version", 1))
    if plugin.provider_version:
        version = f"{plugin.provider} {plugin.provider_version} {version}"
    return Component(name=name, options=options, version=version)


def create(kind: Kind, component: Component, *arguments: Any) -> Any:
    factory = find(kind, component.name).load()
    types = _option_types(factory)
    # Options are stored as JSON, so a tuple or a path needs its type back.
    options = {
        key: types[key].validate_python(value) if key in types else value
        for key, value in component.options.items()
    }
    return factory(*arguments, **options)


def split_options(written: str) -> dict[str, str]:
    options: dict[str, str] = {}
    for position, item in enumerate(filter(str.strip, written.split(","))):
        key, equals, value = (part.strip() for part in item.partition("="))
        if not equals:
            if position > 0:
                raise InputError(f"write {key!r} as OPTION=VALUE.")
            key, value = "name", key
        if key in options:
            raise InputError(f"{key!r} is set twice.")
        options[key] = value
    return options


@cache
def _option_types(factory: Callable[..., Any]) -> dict[str, TypeAdapter[Any]]:
    parameters = inspect.signature(factory, eval_str=True).parameters.values()
    return {
        option.name: TypeAdapter(Any if option.annotation is option.empty else option.annotation)
        for option in parameters
        if option.kind is option.KEYWORD_ONLY
    }


def _settle(factory: Callable[..., Any], given: dict[str, str]) -> dict[str, Any]:
    parameters = inspect.signature(factory).parameters
    types = _option_types(factory)
    extra = {key: _literal(value) for key, value in given.items() if key not in types}
    if extra and not any(option.kind is option.VAR_KEYWORD for option in parameters.values()):
        wrong = next(iter(extra))
        if wrong == "name":
            raise InputError(f"write {given[wrong]!r} as OPTION=VALUE. {suggest(given[wrong], types)}")
        raise InputError(f"there is no option {wrong!r}. {suggest(wrong, types)}")
    options = {}
    for key, adapter in types.items():
        if key not in given and parameters[key].default is inspect.Parameter.empty:
            raise InputError(f"the option {key!r} is required.")
        candidates = [_literal(given[key]), given[key]] if key in given else [parameters[key].default]
        options[key] = adapter.dump_python(_first_valid(key, adapter, candidates), mode="json")
    return options | extra


def _first_valid(key: str, adapter: TypeAdapter[Any], candidates: list[Any]) -> Any:
    for candidate in candidates[:-1]:
        with suppress(ValidationError):
            return adapter.validate_python(candidate)
    try:
        return adapter.validate_python(candidates[-1])
    except ValidationError as error:
        raise InputError(f"{key}={candidates[-1]}: {first_reason(error)}.") from None


def _literal(text: str) -> Any:
    """The number, truth value or None that `text` spells, else the text itself."""
    with suppress(ValueError):
        return json.loads("null" if text.lower() == "none" else text.lower())
    with suppress(ValueError):
        return parse_number(text)
    return text
