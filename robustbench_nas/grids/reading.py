"""Reading a grid file and its overrides into plain tables whose keys are all known."""

import re
import tomllib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

from pydantic import BaseModel

from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.shipped import built_in_grids
from robustbench_nas.grids.schema import FileKeys, GridHead, LayerKeys, Setup
from robustbench_nas.store.versions import todays_grid

MAX_BYTES = 1_000_000
Layer = dict[str, Any]
_PART_OF_A_KEY = re.compile(r"""\s*(?:"([^"]*)"|'([^']*)'|([^.]+?))\s*(?:\.|$)""")


class Document(NamedTuple):
    """A grid's own keys, as a file or a Python call gives them."""

    keys: Layer
    path: Path
    """The grid takes its name from this path, and starts its relative paths there."""
    text: str | None = None


def read_grid(name: str) -> Document:
    """Reads the grid file at the path `name`, or else the built-in grid of that name."""
    path = Path(name) if Path(name).is_file() else built_in_grids().get(name)
    if path is None:
        raise InputError(
            f"There is no grid file or built-in grid called {name!r}. {suggest(name, built_in_grids())}"
        )
    text = read_grid_text(path)
    return Document(checked_document(todays_grid(parse_toml(text, path)), path), path, text)


def read_grid_text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_BYTES:,} bytes.")
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


def parse_toml(text: str, path: Path) -> Layer:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(
            f"{path} is not valid TOML: {error}. Names and fractions need straight quotes, as in "
            'eps = "8/255", and decimals need a point.'
        ) from None


def checked_document(document: Layer, path: Path) -> Layer:
    newest = GridHead().format
    if document.get("format", newest) != newest:
        raise InputError(
            f"{path} has format {document['format']!r}; this rbnas reads only format = {newest}."
        )
    check_keys(document, FileKeys, str(path))
    return document


def extended(document: Layer, source: Path) -> Layer:
    """Puts `document` on top of the built-in grid that it extends, without that grid's tables."""
    if "extends" not in document:
        return document
    name, grids = document["extends"], built_in_grids()
    if not isinstance(name, str) or name not in grids:
        raise InputError(f"{source}: extends must name a built-in grid. {suggest(str(name), grids)}")
    base = extended(read_grid(str(grids[name])).keys, grids[name])
    profiles = {
        profile: _inherited(layer, document.get("profiles", {}).get(profile, {}))
        for profile, layer in base.get("profiles", {}).items()
    }
    return merged(_inherited(base, document) | {"profiles": profiles}, document)


def _inherited(base: Layer, own: Layer) -> Layer:
    # Otherwise a setup that the user cannot see would win over the keys that they wrote.
    general = {key: value for key, value in own.items() if key in Setup.model_fields}
    setups = {name: merged(setup, general) for name, setup in base.get("setups", {}).items()}
    return {key: value for key, value in base.items() if key != "tables"} | {"setups": setups}


def read_overrides(settings: Sequence[str]) -> Layer:
    """Parses the command line's `--set KEY=VALUE` flags."""
    return overrides_from(map(_assignment, settings))


def _assignment(setting: str) -> tuple[str, Any]:
    key, equals, value = setting.partition("=")
    if not (key.strip() and equals):
        raise InputError(f"Write --set {setting} as KEY=VALUE, such as train.epochs=5.")
    try:
        return key, tomllib.loads(f"value = {value}")["value"]
    except tomllib.TOMLDecodeError:
        return key, value.strip()  # The shell has eaten the quotes.


def overrides_from(assignments: Iterable[tuple[str, Any]]) -> Layer:
    """Nests each value under its dotted key. A part of a key that has a dot of its own needs quotes."""
    layer: Layer = {}
    for dotted, change in assignments:
        for part in reversed(_PART_OF_A_KEY.findall(dotted) or [dotted]):
            change = {"".join(part): change}
        earlier, now = flattened(layer), flattened(change)
        if twice := [key for key in now if key in earlier and earlier[key] != now[key]]:
            raise InputError(f"{twice[0]} is set twice, and the first value would have no effect. Keep one.")
        layer = merged(layer, change)
    check_keys(layer, LayerKeys, "--set")
    return layer


def merged(*layers: Layer) -> Layer:
    """Merges layers, of which later values win. Tables merge key by key, and lists are replaced."""
    result: Layer = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both_tables else value
    return result


def flattened(layer: Layer) -> Layer:
    """Returns each value under its dotted key."""
    result: Layer = {}
    for key, value in layer.items():
        if isinstance(value, dict):
            result |= {f"{key}.{inner}": leaf for inner, leaf in flattened(value).items()}
        else:
            result[key] = value
    return result


def check_keys(value: Any, schema: Any, source: str, where: str = "") -> None:
    is_model = isinstance(schema, type) and issubclass(schema, BaseModel)
    if not is_model and get_origin(schema) is not dict:
        return
    if not isinstance(value, dict):
        raise InputError(f"{source}: {where[:-1]} must be a table, written under [{where[:-1]}].")
    for key, inner in value.items():
        if is_model and key not in schema.model_fields:
            misplaced = key in LayerKeys.model_fields and where
            hint = f"Move it above [{where[:-1]}]." if misplaced else suggest(key, schema.model_fields)
            raise InputError(f"{source}: unknown key {where + key!r}. {hint}")
        inner_schema = schema.model_fields[key].annotation if is_model else get_args(schema)[1]
        check_keys(inner, inner_schema, source, f"{where}{key}.")
