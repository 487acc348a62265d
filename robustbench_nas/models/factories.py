"""Models from a user's Python file, named as file.py:factory."""

import hashlib
import inspect
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.paths import user_path

_FORM = re.compile(r"(?P<file>.+\.py)(?::(?P<factory>.*))?")


def resolve_factory(text: str, base: Path) -> Component | None:
    """None unless `text` names a Python file. The file is not run."""
    match = _FORM.fullmatch(text)
    if not match:
        return None
    if not (match["factory"] or "").isidentifier():
        raise InputError(f"Name the function or class that makes the model, like {match['file']}:make_model.")
    path = user_path(match["file"], base).resolve()
    return Component(name=f"{path.name}:{match['factory']}", version=_hash(path), path=str(path))


def call_factory(component: Component, info: DataInfo) -> nn.Module:
    """Run the file and call its factory, with `info` if its first parameter has that name."""
    assert component.path is not None
    path, name = Path(component.path), component.name.rpartition(":")[2]
    if _hash(path) != component.version:
        raise InputError(f"{path} changed while rbnas was running. Run the command again.")
    try:
        # What the file prints must not end up in the JSON on standard output.
        with redirect_stdout(sys.stderr), _own_neighbours(path.parent):
            factory = _find(_run(path, component.version), name)
            takes_info = list(inspect.signature(factory).parameters)[:1] == ["info"]
            return factory(info) if takes_info else factory()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}:{name} failed: {type(error).__name__}: {error}") from error


def _hash(path: Path) -> str:
    try:
        return hashlib.sha256(path.read_bytes()).hexdigest()[:16]
    except OSError as error:
        raise InputError(f"Cannot read the model file {path}: {error.strerror}.") from None


@contextmanager
def _own_neighbours(folder: Path) -> Iterator[None]:
    """The file may import from its folder, and another model's may have modules of the same names."""
    before = set(sys.modules)
    sys.path.insert(0, str(folder))
    try:
        yield
    finally:
        sys.path.remove(str(folder))
        if str(folder) not in sys.path:
            sys.path.append(str(folder))  # for imports inside `forward`
        for name in sys.modules.keys() - before:
            module = vars(sys.modules[name]) if isinstance(sys.modules[name], ModuleType) else {}
            places = [module.get("__file__"), *module.get("__path__", ())]
            if any(str(place).startswith(str(folder / name.partition(".")[0])) for place in places):
                del sys.modules[name]


def _run(path: Path, version: str) -> ModuleType:
    spec = spec_from_file_location(f"rbnas_model_{version}", path)
    assert spec is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return module


def _find(module: ModuleType, name: str) -> Callable[..., nn.Module]:
    callables = {key: value for key, value in vars(module).items() if callable(value)}
    if name not in callables:
        raise InputError(f"{module.__file__} has no function or class {name!r}. {suggest(name, callables)}")
    found = callables[name]
    return (lambda: found) if isinstance(found, nn.Module) else found
