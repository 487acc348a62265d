"""From a text such as "pgd:steps=20" or "mine.py:attack" to a configured plugin.

`resolve` checks the text and gives a `Component`, which can be stored. `create` makes the plugin from that.
"""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from typing import Any

from robustbench_nas.core.component import Component, UsedFile
from robustbench_nas.core.digests import file_digest
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.keys import LEFT_OUT_OPTIONS
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.values import digest
from robustbench_nas.plugins import objects
from robustbench_nas.plugins.calling import Maker
from robustbench_nas.plugins.fingerprints import State
from robustbench_nas.plugins.options import PluginRef
from robustbench_nas.plugins.registry import BUILT_IN, Kind, available, find, singular
from robustbench_nas.plugins.sources import Source, load_source, named_source
from robustbench_nas.plugins.user_files import used_files

_IN_A_FILE = re.compile(r"(?P<file>.+?\.py)(?::(?P<name>[^:,]*)(?:[:,](?P<options>.*))?)?", re.DOTALL)
_trusted: dict[tuple[Kind, str], Component] = {}


def in_a_file(kind: Kind, text: str) -> re.Match[str] | None:
    """The parts of `file.py:name:options`. A registered plugin's option may end in .py too."""
    return None if PluginRef.parse(text).name in available(kind) else _IN_A_FILE.fullmatch(text.strip())


def names_a_plugin(kind: Kind, text: str) -> bool:
    """Whether `text` is a registered name, names something in a Python file, or stands for an object."""
    return PluginRef.parse(text).name in available(kind) or is_users_code(kind, text)


def is_users_code(kind: Kind, text: str) -> bool:
    return objects.is_object(text) or in_a_file(kind, text) is not None


def is_built_in(kind: Kind, name: str) -> bool:
    return any(plugin.provider == BUILT_IN for plugin in available(kind).get(name, ()))


def resolve(kind: Kind, text: str, base: Path = Path()) -> Component:
    """Check `NAME[:OPTION=VALUE,...]` or `file.py:name[:OPTION=VALUE,...]`, whose path starts at `base`.

    "timm:x" is short for "timm:name=x".
    """
    if not isinstance(text, str):
        raise InputError(f"Name the {singular(kind)} with a string, not {text!r}.")
    component, written = locate(kind, text, base)
    maker = _maker(kind, component)
    try:
        # The defaults in a user's file are a part of its code, which the version covers.
        options = maker.options.settle(written, component.name, with_defaults=component.path is None)
    except InputError as error:
        raise InputError(f"In the {singular(kind)} {objects.label(text)[:200]!r}: {error}") from None
    left_out = LEFT_OUT_OPTIONS.get((kind, component.name), {})
    keyed = {key: value for key, value in options.items() if (key, value) not in left_out.items()}
    return component.model_copy(update={"options": keyed})


def locate(kind: Kind, text: str, base: Path = Path()) -> tuple[Component, str]:
    """The plugin that `text` names, without options, and its options as they are written."""
    if objects.is_object(text):
        return objects.component_of(text), ""
    if parts := in_a_file(kind, text):
        return _from_a_file(kind, parts, base), parts["options"] or ""
    name, written = PluginRef.parse(text)
    return find(kind, name).component(), written


def create(kind: Kind, component: Component, *arguments: Any) -> Any:
    if component.path is None and is_users_code(kind, component.name):
        component = trusted(kind, component.name).model_copy(update={"options": component.options})
    for used in _files_of(kind, component):
        if used.path and not (Path(used.path).is_file() and file_digest(Path(used.path)) == used.digest):
            raise InputError(f"{used.path} changed while rbnas was running. Run the command again.")
    running: Any = nullcontext()
    if parts := in_a_file(kind, component.name):
        # A file may build its network, or seed it, as it runs. Each model gets a run of its own.
        source = (Source if kind == "models" else load_source)(Path(str(component.path)))
        running = source.running(parts["name"])
    maker = _maker(kind, component)
    with running:
        return maker.make(arguments, LEFT_OUT_OPTIONS.get((kind, component.name), {}) | component.options)


def trust(kind: Kind, names: Iterable[str], components: Iterable[Component]) -> None:
    """Let model files and genotypes refer to these plugins, which the user has named, by `names`."""
    for name, component in zip(names, components, strict=True):
        if is_users_code(kind, component.name):
            _maker(kind, component)  # The file runs now, and not in the middle of some seeded work.
            _trusted[kind, name] = component


def trusted(kind: Kind, text: str) -> Component:
    """As `resolve`, for a text that a stored file holds. It runs no code that the user has not named."""
    if not is_users_code(kind, text):
        return resolve(kind, text)
    if (kind, text) not in _trusted:
        raise InputError(
            f"This model needs the {singular(kind)} {objects.label(text)!r}, and a stored file may not run "
            "code. If you trust that code, pass it or its file.py:name: rb.load_model(FILE, plugins=[...]), "
            "or --plugin in rbnas export."
        )
    return _trusted[kind, text]


def target_of(kind: Kind, component: Component) -> Any:
    """Returns the function, class or object that the plugin is made from."""
    return _maker(kind, component).target


@contextmanager
def own_run(kind: Kind, component: Component) -> Iterator[Callable[[], set[Path]]]:
    """Runs the plugin's file for this block alone. It gives a function that tells what the file imported."""
    if not in_a_file(kind, component.name):
        yield set
        return
    Source(file := Path(str(component.path)))
    try:
        yield lambda: load_source(file).imported
    finally:
        load_source(file).forget()


def named_by(state: State, imported: Iterable[Path]) -> dict[str, str | None]:
    """Returns the digests of the files and of the environment variables that the texts in `state` name."""
    named: dict[str, str | None] = {}
    for used in used_files({*state.files, *imported}):
        named[used.name] = f"{named.get(used.name, '')}{used.digest}"
    variables = sorted(text for text in state.texts if re.fullmatch("[A-Z][A-Z0-9_]+", text))
    return named | {f"${name}": digest(os.environ.get(name)) for name in variables}


def _from_a_file(kind: Kind, parts: re.Match[str], base: Path) -> Component:
    name = (parts["name"] or "").strip()
    if not name.isidentifier():
        raise InputError(
            f"Name the function or class in the file, like {parts['file']}:make_{singular(kind)}."
        )
    file = user_path(parts["file"], base).resolve()
    files = named_source(file).files
    uses = tuple(used for used in files if used.path != str(file))
    (own,) = set(files) - set(uses)
    return Component(name=f"{file.name}:{name}", version=own.digest, path=str(file), uses=uses)


def _files_of(kind: Kind, component: Component) -> list[UsedFile]:
    own = UsedFile(name=component.name, digest=component.version, path=component.path)
    return [own, *component.uses] if in_a_file(kind, component.name) else list(component.uses)


def _maker(kind: Kind, component: Component) -> Maker:
    if objects.is_object(component.name):
        return Maker(kind, objects.value_of(str(component.path)), installed=False)
    if parts := in_a_file(kind, component.name):
        return Maker(kind, load_source(Path(str(component.path))).get(parts["name"]), installed=False)
    return _installed_maker(kind, find(kind, component.name).load())


@cache
def _installed_maker(kind: Kind, target: Any) -> Maker:
    return Maker(kind, target, installed=True)


def short_name(component: Component) -> str:
    """Without the file that it is in."""
    return objects.label(component.name).rpartition(":")[2]
