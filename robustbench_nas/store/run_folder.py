"""The layout of a run folder, and reading what it holds."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel, ValidationError

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Manifest, PlannedStage
from robustbench_nas.core.records import Failure, Record
from robustbench_nas.store.atomic import write_atomically


class StageFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    @property
    def spec_file(self) -> Path:
        return self.path / "spec.json"

    @property
    def checkpoint_file(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def model_file(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def genotype_file(self) -> Path:
        return self.path / "genotype.json"

    @property
    def record_file(self) -> Path:
        return self.path / "result.json"

    @property
    def failure_file(self) -> Path:
        return self.path / "failure.json"

    @property
    def digest_file(self) -> Path:
        return self.path / "digest.txt"

    @property
    def log_file(self) -> Path:
        return self.path / "log.txt"

    def record(self) -> Record | None:
        """The stage's result, or None unless it and its files are whole, and its parents' files unchanged."""
        try:
            record = Record.model_validate_json(self.record_file.read_bytes())
            whole = all((self.path / name).stat().st_size == size for name, size in record.files.items())
        except FileNotFoundError:
            return None
        except ValidationError:
            _refuse_newer(self.record_file, Record)
            return None
        current = all(
            StageFolder(self.path.with_name(parent)).digest() in (None, digest)
            for parent, digest in record.made_from.items()
        )
        return record if whole and current else None

    def digest(self) -> str | None:
        """A hash of the model or genotype that the stage made last."""
        try:
            return self.digest_file.read_text(encoding="utf-8")
        except FileNotFoundError:
            return None

    def write_digest(self, file: Path) -> None:
        with file.open("rb") as content:
            write_atomically(self.digest_file, hashlib.file_digest(content, "sha256").hexdigest()[:16])

    def write_record(self, record: Record) -> None:
        write_atomically(self.record_file, record.model_dump_json())

    def failure(self) -> Failure | None:
        try:
            return Failure.model_validate_json(self.failure_file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write_failure(self, failure: Failure) -> None:
        write_atomically(self.failure_file, failure.model_dump_json())


@dataclass(frozen=True)
class RunFolder:
    root: Path

    @property
    def manifest_file(self) -> Path:
        return self.root / "run.json"

    @property
    def report_folder(self) -> Path:
        return self.root / "report"

    def stage(self, key: str) -> StageFolder:
        return StageFolder(self.root / "stages" / key)

    def unfinished(self, stages: Iterable[PlannedStage]) -> dict[str, PlannedStage]:
        """Those without a record, and their dependants, which a new model or genotype may outdate."""
        found: dict[str, PlannedStage] = {}
        for stage in stages:
            if self.stage(stage.key).record() is None or any(parent in found for parent in stage.parents):
                found[stage.key] = stage
        return found

    def manifest(self) -> Manifest:
        try:
            return Manifest.model_validate_json(self.manifest_file.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise InputError(f"{self.root} is not a run folder: it has no run.json.") from None
        except ValidationError:
            _refuse_newer(self.manifest_file, Manifest)
            raise InputError(
                f"{self.manifest_file} is damaged. Run the command that made it again: "
                "that rewrites the file and keeps every finished stage."
            ) from None

    def write_manifest(self, manifest: Manifest) -> None:
        _refuse_newer(self.manifest_file, Manifest)
        write_atomically(self.manifest_file, manifest.model_dump_json())


def _refuse_newer(file: Path, model: type[BaseModel]) -> None:
    """A later version's file must not pass for a damaged one, which would be overwritten."""
    stored = None
    with suppress(FileNotFoundError, ValueError):
        stored = json.loads(file.read_bytes())
    known = model.model_fields["format"].default
    match stored:
        case {"format": int(found)} if found > known:
            raise InputError(
                f"{file} has format {found}, and this version of rbnas reads format {known}. "
                "Upgrade rbnas, or use another folder."
            )
