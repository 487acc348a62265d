"""Finding and removing the stages that no plan uses."""

import re
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from robustbench_nas.core.manifest import STAGE_KEY
from robustbench_nas.store.claims import ClaimedError, holder, holding
from robustbench_nas.store.live import live_stages
from robustbench_nas.store.run_folder import RunFolder


@dataclass(frozen=True)
class UnusedStage:
    key: str
    size: int
    """The size is in bytes."""


def unused_stages(run: RunFolder) -> list[UnusedStage]:
    """Lists the stages that no plan uses, the largest first."""
    stages = [UnusedStage(key, _size(run, key)) for key in _unused_keys(run)]
    return sorted(stages, key=lambda stage: -stage.size)


def remove_stages(run: RunFolder, stages: Iterable[UnusedStage]) -> list[UnusedStage]:
    """Remove those that are still unused, and return them. A plan may have come since they were listed."""
    removed = []
    with run.plans_locked():
        unused = set(_unused_keys(run))
        for stage in (stage for stage in stages if stage.key in unused):
            folder = run.stage(stage.key)
            with suppress(ClaimedError):
                if folder.path.is_symlink():
                    folder.path.unlink()  # What it points to belongs to another run.
                else:
                    with holding(folder):
                        folder.record_file.unlink(missing_ok=True)
                    shutil.rmtree(folder.path)
                removed.append(stage)
    return removed


def _unused_keys(run: RunFolder) -> list[str]:
    run.plans()  # This refuses a folder that is no run's, before anything is written there.
    with run.plans_locked():
        plans = [*run.plans(), *run.plans_of_other_profiles()]
        needed = live_stages(run) | {stage.key for plan in plans for stage in plan.stages}
    stored = run.stored_keys()
    needed.update(key for key in stored if key not in needed and holder(run.stage(key)))
    # A spec names its parents, and may also name a file in another stage's folder, such as its weights.
    # A search lists its trials.
    unread = list(needed)
    while unread:
        stage = run.stage(unread.pop())
        for file in filter(Path.exists, (stage.spec_file, stage.trials_file)):
            named = set(re.findall(STAGE_KEY, file.read_text(encoding="utf-8", errors="replace"))) - needed
            needed |= named
            unread += named
    return [key for key in stored if key not in needed]


def _size(run: RunFolder, key: str) -> int:
    folder = run.stage(key).path
    return (
        0
        if folder.is_symlink()
        else sum(file.lstat().st_size for file in folder.rglob("*") if file.is_file())
    )
