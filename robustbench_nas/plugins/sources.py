"""Running a user's Python file, with its imports kept apart from every other file's.

Two repositories may each have a `utils`. So a file's own modules are loaded into a package that is private
to it, and its import statements, those inside functions too, are led there.
"""

import builtins
import importlib
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, redirect_stdout
from contextvars import ContextVar
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.values import digest
from robustbench_nas.plugins.imports import imports_of, is_users, ordinary_module, reachable_files
from robustbench_nas.plugins.user_files import used_files

PRIVATE = "rbnas_source_"
_loaded: dict[Path, "Source"] = {}
_named: ContextVar[dict[Path, "Source"] | None] = ContextVar("named", default=None)


def load_source(file: Path) -> "Source":
    """Returns the file's last run."""
    return _loaded.get(file) or Source(file)


def named_source(file: Path) -> "Source":
    """Runs a file that a call names, since what it read or cached in an earlier call may have changed."""
    if (named := _named.get()) is None:
        return Source(file)
    return named.get(file) or named.setdefault(file, Source(file))


@contextmanager
def running_files_once() -> Iterator[None]:
    """Within this, a file that is named many times runs only the first time."""
    token = _named.set({})
    try:
        yield
    finally:
        _named.reset(token)


class Source:
    def __init__(self, file: Path) -> None:
        self.file, self.package = file, PRIVATE + digest(str(file))
        self.imported: set[Path] = set()
        """The user's modules that it has run so far, under whatever computed names."""
        self.builtins = {**vars(builtins), "__import__": self._import}
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self._import_module, __getattr__=importlib.__getattribute__
        )
        self._outer_path: list[str] | None = None
        try:
            self._folders, name = _place(file)
        except OSError as error:
            raise InputError(f"Cannot read {file}: {error.strerror}.") from None
        for earlier in [earlier for earlier in sys.modules if earlier.startswith(self.package)]:
            del sys.modules[earlier]
        sys.modules[self.package] = module_from_spec(ModuleSpec(self.package, None, is_package=True))
        importlib.invalidate_caches()
        self.forget()
        with self.running(""):
            self.module = self._run(name)
        self.files = used_files(reachable_files({file, *self.imported}, self._users_module))
        """The file itself, and all the user's code that it can import."""
        _loaded[file] = self

    def forget(self) -> None:
        """Makes the next use run the file again."""
        _loaded.pop(self.file, None)

    def get(self, name: str) -> Any:
        if not hasattr(self.module, name):
            offered = [key for key, value in vars(self.module).items() if callable(value)]
            raise InputError(f"{self.file} has no function or class {name!r}. {suggest(name, offered)}")
        return getattr(self.module, name)

    @contextmanager
    def running(self, name: str) -> Iterator[None]:
        """Run the file's code as its author would, with its folders on `sys.path`, and then undo that."""
        self._outer_path, modules = list(sys.path), set(sys.modules)
        sys.path[:0] = self._folders
        try:
            # What the file prints must not end up in the JSON on standard output.
            with redirect_stdout(sys.stderr), self._finding():
                yield
        except InputError:
            raise
        except (Exception, SystemExit) as error:
            reason = re.sub(rf"{self.package}\.?", "", f"{type(error).__name__}: {error}")
            raise InputError(f"{self.file}{name and ':'}{name} failed: {reason}") from error
        finally:
            self._folders = self.search_path()
            sys.path[:], self._outer_path = self._outer_path, None
            self._evict(sys.modules.keys() - modules)

    @contextmanager
    def _finding(self) -> Iterator[None]:
        sys.meta_path.insert(0, self)
        try:
            yield
        finally:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        package, _, inner = name.partition(".")
        if package != self.package:
            return None
        spec = PathFinder.find_spec(name, path if "." in inner else self.search_path())
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _Loader(name, spec.loader.path, self)
        return spec

    def _run(self, name: str | None) -> ModuleType:
        if name:
            return importlib.import_module(f"{self.package}.{name}")
        name = f"{self.package}.{self.file.stem.replace('.', '_')}"
        loader = _Loader(name, str(self.file), self)
        spec = spec_from_file_location(name, self.file, loader=loader)
        assert spec is not None
        module = sys.modules[name] = module_from_spec(spec)
        loader.exec_module(module)
        return module

    def search_path(self) -> list[str]:
        """The file's folders, with those that its code has added to `sys.path`."""
        if self._outer_path is None:
            return self._folders
        added = Counter(sys.path) - Counter(self._outer_path)
        return list(dict.fromkeys(str(Path(folder).absolute()) for folder in sys.path if folder in added))

    def _own(self, name: str) -> ModuleSpec | None:
        """The top-level module `name`, if the file's folders have one."""
        spec = None if name in sys.stdlib_module_names else PathFinder.find_spec(name, self.search_path())
        if spec is None or not is_users(spec):
            return None
        # As in Python, a plain folder such as data/ or wandb/ doesn't hide an installed package.
        installed = None if spec.has_location else ordinary_module(name)
        return None if installed and (installed.has_location or not is_users(installed)) else spec

    def _users_module(self, name: str) -> ModuleSpec | None:
        spec = self._own(name) or ordinary_module(name)
        return spec if spec and is_users(spec) else None

    def _evict(self, names: set[str]) -> None:
        """A library may have imported the file's modules under their plain names, as unpickling does."""
        own = {top: self._own(top) for top in {name.partition(".")[0] for name in names} & names}
        for name in names:
            if own.get(name.partition(".")[0]) and (file := getattr(sys.modules.pop(name), "__file__", None)):
                self.imported.add(Path(file).resolve())

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        top = name.partition(".")[0]
        if not (level or self._own(top)):
            module = builtins.__import__(name, globals, locals, fromlist)
            return self._importlib if module is importlib else module
        with self._finding():
            inner = name if level else f"{self.package}.{name}"
            module = builtins.__import__(inner, globals, locals, fromlist, level)
        return module if fromlist else sys.modules[f"{self.package}.{top}"]

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        is_own = not name.startswith(".") and self._own(name.partition(".")[0])
        with self._finding():
            return importlib.import_module(f"{self.package}.{name}" if is_own else name, package)


def _place(file: Path) -> tuple[list[str], str | None]:
    """The folders to import from, and the file's dotted name if it must run as a part of its package."""
    dots = min(max((level for level, _ in imports_of(file)), default=0), len(file.parents) - 1)
    root = file.parents[dots]
    while (root / "__init__.py").is_file() and root != root.parent:
        root = root.parent
    folders = [root, file.parent] if dots else [file.parent, root]
    # A script that is run from the top of its repository imports from there.
    folders += [Path.cwd()] * file.is_relative_to(Path.cwd())
    name = ".".join(file.relative_to(root).with_suffix("").parts).removesuffix(".__init__")
    return list(dict.fromkeys(map(str, folders))), name if dots else None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, source: Source) -> None:
        super().__init__(name, path)
        self._source = source

    def get_code(self, fullname: str) -> CodeType:
        # Python's cache of compiled code would miss an edit that keeps a file's size and its second.
        return compile(Path(self.path).read_bytes(), self.path, "exec", dont_inherit=True)

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._source.builtins
        self._source.imported.add(Path(self.path).resolve())
        super().exec_module(module)
