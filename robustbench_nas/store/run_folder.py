"""The layout of a run folder, and reading what it holds."""

from dataclasses import dataclass
from pathlib import Path

from pydantic import ValidationError

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Manifest
from robustbench_nas.core.records import Failure, Record
from robustbench_nas.store.atomic import write_atomically


class StageFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.spec_file = path / "spec.json"
        self.checkpoint_file = path / "checkpoint.pt"
        self.model_file = path / "model.safetensors"
        self.genotype_file = path / "genotype.json"

    def record(self) -> Record | None:
        """The stage's result, or None unless it and its files are whole."""
        try:
            record = Record.model_validate_json((self.path / "result.json").read_bytes())
            whole = all((self.path / name).stat().st_size == size for name, size in record.files.items())
        except (FileNotFoundError, ValidationError):
            return None
        return record if whole else None

    def write_record(self, record: Record) -> None:
        write_atomically(self.path / "result.json", record.model_dump_json())

    def failure(self) -> Failure | None:
        try:
            return Failure.model_validate_json((self.path / "failure.json").read_bytes())
        except (FileNotFoundError, ValidationError):
            return None


@dataclass(frozen=True)
class RunFolder:
    root: Path

    def stage(self, key: str) -> StageFolder:
        return StageFolder(self.root / "stages" / key)

    def manifest(self) -> Manifest:
        try:
            return Manifest.model_validate_json((self.root / "run.json").read_bytes())
        except FileNotFoundError:
            raise InputError(f"{self.root} is not a run folder: it has no run.json.") from None

    def write_manifest(self, manifest: Manifest) -> None:
        write_atomically(self.root / "run.json", manifest.model_dump_json())
