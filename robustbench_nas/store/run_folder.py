"""The layout of a run folder: its stages, the plans that use them, and their reports."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from robustbench_nas.core.errors import InputError, explaining_full_disk
from robustbench_nas.core.manifest import STAGE_KEY, Manifest, PlannedStage
from robustbench_nas.core.values import digest
from robustbench_nas.store.atomic import remove_leftovers, write_atomically
from robustbench_nas.store.locks import locked
from robustbench_nas.store.migrations import from_version_1
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.store.versions import read_stored, refuse_newer

Spec = TypeVar("Spec")


@dataclass(frozen=True)
class RunFolder:
    """Several grids may share a folder and its stages. Each has its own manifest and report."""

    root: Path
    grid: str | None = None
    """The grid whose manifest and report are meant. None stands for the one that was planned last."""
    waiting: dict[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """What stages that wait for others have left in memory, for the worker that holds this object."""

    @property
    def manifest_file(self) -> Path:
        return self.root / "run.json"

    @property
    def report_folder(self) -> Path:
        """The first grid has report/, so that its links stay good. Later grids go in reports/."""
        if first := self._first_grid():
            name = _file_name(self.grid or self.manifest().grid)
            if name != first:
                return self.root / "reports" / name
        return self.root / "report"

    def budget_file(self, grid_digest: str) -> Path:
        return self.root / "plans" / "budgets" / f"{grid_digest}.json"

    @property
    def lengths_file(self) -> Path:
        """Has the lengths that a `training_time` came to. All grids share them, and so their trainings."""
        return self.budget_file("lengths")

    def add_choices(self, file: Path, choices: Mapping[str, Any]) -> None:
        """Stores what a time was turned into, beside what other commands have stored in `file`."""
        with self.plans_locked():
            write_atomically(file, json.dumps(read_choices(file) | dict(choices), indent=1))

    def stage(self, key: str) -> StageFolder:
        return StageFolder(self.root / "stages" / key)

    def as_stored(self, spec: Spec) -> Spec:
        """Returns `spec`, or the one under whose key an earlier release stored the same stage here."""
        return from_version_1.spec_as_stored(spec, self.root / "stages")

    def stored_keys(self) -> list[str]:
        """Lists every stage that has a folder, whether or not a plan uses it."""
        paths = sorted(self.root.glob("stages/*"))
        return [path.name for path in paths if re.fullmatch(STAGE_KEY, path.name) and path.is_dir()]

    def unfinished(self, stages: Iterable[PlannedStage]) -> dict[str, PlannedStage]:
        """Returns the stages without a record, and their dependants, which a new parent may outdate."""
        found: dict[str, PlannedStage] = {}
        for stage in stages:
            if self.stage(stage.key).record() is None or any(parent in found for parent in stage.parents):
                found[stage.key] = stage
        return found

    def manifest(self) -> Manifest:
        if self.grid is None:
            return self._read(self.manifest_file)
        if (file := self._grid_file(self.grid)).exists():
            return self._read(file)
        plans = self.plans()
        named = [plan for plan in plans if plan.grid == self.grid]
        if not named:
            known = ", ".join(dict.fromkeys(repr(plan.grid) for plan in plans))
            raise InputError(f"{self.root} has no grid called {self.grid!r}. It has: {known}.")
        # Lone trainings share one name, and so do lone searches.
        stages = {stage.key: stage for plan in named for stage in plan.stages}
        return named[-1].model_copy(update={"stages": tuple(stages.values())})

    def plans(self) -> list[Manifest]:
        """Returns each grid's last plan and those of all lone stages. That of run.json comes last."""
        latest = self._read(self.manifest_file)
        files = [*self._grid_files(), *sorted(self._plans_folder.glob("lone/*.json"))]
        return [*(plan for plan in map(self._read, files) if plan != latest), latest]

    def plans_of_other_profiles(self) -> list[Manifest]:
        """Returns the last plan of each profile that another profile of its grid has replaced."""
        return [self._read(file) for file in sorted(self._plans_folder.glob("profiles/[!.]*.json"))]

    def has_several_grids(self) -> bool:
        return len(self._grid_files()) > 1

    def write_manifest(self, manifest: Manifest) -> None:
        """A manifest with tables replaces its grid's last one. Those without, of lone stages, add up."""
        for file in (self.manifest_file, self._file_for(manifest)):
            refuse_newer(file, Manifest)
        with self.plans_locked():
            remove_leftovers(self._plans_folder)
            # An older version of rbnas kept its plan in run.json alone.
            if not self._first_grid():
                with suppress(InputError):
                    self._keep(self._read(self.manifest_file))
            self._set_aside_other_profile(manifest)
            self._keep(manifest)
            self._profile_file(manifest).unlink(missing_ok=True)
            if manifest.tables or not self._first_grid():
                write_atomically(self.manifest_file, manifest.model_dump_json())

    @contextmanager
    def plans_locked(self) -> Iterator[None]:
        """While this lasts, no other process stores a plan here. It may be entered twice."""
        with explaining_full_disk():
            self._plans_folder.mkdir(parents=True, exist_ok=True)
            with locked(self._plans_folder / "lock", is_reentrant=True):
                yield

    @property
    def _plans_folder(self) -> Path:
        return self.root / "plans"

    def _grid_file(self, grid: str) -> Path:
        return self._plans_folder / f"{_file_name(grid)}.json"

    def _grid_files(self) -> list[Path]:
        return sorted(self._plans_folder.glob("[!.]*.json"))

    def _file_for(self, manifest: Manifest) -> Path:
        if manifest.tables:
            return self._grid_file(manifest.grid)
        return self._plans_folder / "lone" / f"{digest([stage.key for stage in manifest.stages])}.json"

    def _profile_file(self, manifest: Manifest) -> Path:
        name = f"{_file_name(manifest.grid)}.{_file_name(manifest.profile or '')}.json"
        return self._plans_folder / "profiles" / name

    def _set_aside_other_profile(self, manifest: Manifest) -> None:
        with suppress(InputError):
            earlier = self._read(self._file_for(manifest))
            if earlier.tables and earlier.profile != manifest.profile:
                write_atomically(self._profile_file(earlier), earlier.model_dump_json())

    def _first_grid(self) -> str | None:
        """Names the file of the grid that owns report/. It gives that up when its plan is deleted."""
        with suppress(OSError, ValueError):
            name = (self._plans_folder / "first.txt").read_text(encoding="utf-8").strip()
            if (self._plans_folder / f"{name}.json").exists():
                return name
        return None

    def _keep(self, manifest: Manifest) -> None:
        write_atomically(self._file_for(manifest), manifest.model_dump_json())
        if manifest.tables and not self._first_grid():
            write_atomically(self._plans_folder / "first.txt", _file_name(manifest.grid))

    def _read(self, file: Path) -> Manifest:
        try:
            return read_stored(file, Manifest)
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{self.root} is not a run folder: it has no run.json.") from None
        except ValidationError:
            raise InputError(
                f"{file} is damaged. Run the command that made it again: "
                "that rewrites the file and keeps every finished stage."
            ) from None


def _file_name(grid: str) -> str:
    """Makes a file name that no other grid has, even on a disk that ignores case."""
    plain = re.sub("[^a-z0-9_-]+", "-", grid.lower())[:64]
    return grid if plain == grid else f"{plain}-{digest(grid)[:8]}"


def read_choices(file: Path) -> dict[str, Any]:
    try:
        return json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError:
        raise InputError(f"{file} is damaged. Delete it, and the lengths are chosen anew.") from None
