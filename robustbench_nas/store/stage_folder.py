"""The files of one stage, and whether its stored result still counts."""

import csv
import json
import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from pydantic import ValidationError

from robustbench_nas.core.digests import file_digest
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import STAGE_KEY
from robustbench_nas.core.records import Failure, Record
from robustbench_nas.core.results import Epoch
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.versions import read_stored


class StageFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.spec_file, self.record_file = path / "spec.json", path / "result.json"
        self.failure_file, self.log_file = path / "failure.json", path / "log.txt"
        self.checkpoint_file, self.digest_file = path / "checkpoint.pt", path / "digest.txt"
        self.model_file, self.genotype_file = path / "model.safetensors", path / "genotype.json"
        self.per_image_file = path / "per-image.npz"
        self.examples_file = path / "examples.npz"
        """The first few images that an attack broke, before and after, for the report's page."""
        self.trials_file = path / "trials.json"
        """The keys of the stages that a search has asked for."""

    def images_file(self, first_row: int) -> Path:
        """Returns the adversarial images of the pool that starts at that row."""
        return self.path / f"adversarial-{first_row}.npz"

    @property
    def images_files(self) -> list[Path]:
        return sorted(self.path.glob("adversarial-*.npz"))

    def epochs_so_far(self) -> tuple[Epoch, ...]:
        """Reads the epochs of a training that has no record, without the defense's own numbers."""
        with (
            suppress(OSError, ValueError, KeyError),
            (self.path / "curves.csv").open(encoding="utf-8") as file,
        ):
            return tuple(
                Epoch.model_validate({key: line[key] or None for key in ("loss", "clean", "robust")})
                for line in csv.DictReader(file)
            )
        return ()

    def trial_keys(self) -> list[str]:
        try:
            return re.findall(STAGE_KEY, self.trials_file.read_text(encoding="utf-8", errors="replace"))
        except FileNotFoundError:
            return []

    def write_trial_keys(self, keys: Iterable[str]) -> None:
        write_atomically(self.trials_file, json.dumps(list(dict.fromkeys(keys))))

    def record(self) -> Record | None:
        """Returns the result, or None unless it and its files are whole, and its parents' unchanged."""
        found = self._checked_record()
        return found if isinstance(found, Record) else None

    def why_unfinished(self) -> str | None:
        """Returns why a stored result no longer counts. None if it does, or if there is none."""
        found = self._checked_record()
        return found if isinstance(found, str) else None

    def digest(self, *, afresh: bool = True) -> str | None:
        """Returns a hash of the stage's model or genotype, for a caller that is about to use that file.

        A damaged file raises InputError. None if the stage has neither.
        """
        if (product := self._product()) is None:
            return None
        found = file_digest(product, afresh=afresh)
        if not self._is_expected(found):
            raise InputError(f"{product} is damaged. Run the command that made it again, to compute it anew.")
        return found

    def write_digest(self, file: Path) -> None:
        """Note the digest of the model or genotype `file`, and of any other weights beside it."""
        for spare in set(self.path.glob("*.safetensors")) - {file}:
            write_atomically(spare.with_suffix(".digest"), file_digest(spare, afresh=True))
        self.state_digest(file_digest(file, afresh=True))

    def is_damaged(self, spare: Path) -> bool:
        """Says whether other weights beside the model, such as another epoch's, have changed."""
        return _read_digest(spare.with_suffix(".digest")) not in (None, file_digest(spare, afresh=True))

    def state_digest(self, digest: str) -> None:
        if self.digest_file.is_dir():
            shutil.rmtree(self.digest_file)
        write_atomically(self.digest_file, digest)

    def write_record(self, record: Record) -> None:
        write_atomically(self.record_file, record.model_dump_json())

    def failure(self) -> Failure | None:
        try:
            return Failure.model_validate_json(self.failure_file.read_bytes())
        except (FileNotFoundError, ValidationError):
            return None

    def write_failure(self, failure: Failure) -> None:
        write_atomically(self.failure_file, failure.model_dump_json())

    def _checked_record(self) -> Record | str | None:
        """Returns the record, or the reason that it doesn't count, or None if there is none."""
        try:
            record = read_stored(self.record_file, Record)
        except FileNotFoundError:
            return None
        except ValidationError:
            return "its record is damaged"
        for name, size in record.files.items():
            file = self.path / name
            is_product = file in (self.model_file, self.genotype_file)
            called = f"{file.stem} file" if is_product else f"file {name}"
            try:
                if file.stat().st_size != size or (is_product and not self._is_expected(file_digest(file))):
                    return f"its {called} is damaged"
            except FileNotFoundError:
                return f"its {called} is missing"
        for parent, used in record.made_from.items():
            if not StageFolder(self.path.with_name(parent)).still_has(used):
                return "the model or genotype that it was made from has changed"
        return record

    def _product(self) -> Path | None:
        return next((file for file in (self.model_file, self.genotype_file) if file.exists()), None)

    def _is_expected(self, found: str) -> bool:
        """Says whether the model or genotype should have the digest `found`."""
        stated = _read_digest(self.digest_file)
        if found == stated:
            return True
        # The damage may be in digest.txt instead. The stage's children know which file they read.
        stages = self.path.parent
        used = _digests_used(stages, stages.stat().st_mtime_ns).get(self.path.name, set())
        return found in used or (stated is None and not used)

    def still_has(self, used: str) -> bool:
        """Says whether a child that read the digest `used` still belongs to this stage."""
        stated = _read_digest(self.digest_file)
        if stated == used:
            return True
        product = self._product()
        return file_digest(product) == used if product else stated is None


def _read_digest(file: Path) -> str | None:
    """Returns None if the file holds no digest."""
    with suppress(OSError, ValueError):
        stated = file.read_text(encoding="utf-8-sig").strip()
        if re.fullmatch("[0-9a-f]{16}", stated):
            return stated
    return None


@lru_cache(maxsize=1)
def _digests_used(stages: Path, _modified: int) -> dict[str, set[str]]:
    """Finds the digests that each stage's children recorded. One scan serves many damaged stages."""
    used: dict[str, set[str]] = {}
    for file in stages.glob("*/result.json"):
        with suppress(OSError, ValidationError, InputError):
            for parent, digest in read_stored(file, Record).made_from.items():
                used.setdefault(parent, set()).add(digest)
    return used
