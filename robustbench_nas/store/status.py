"""Where each stage of a run stands, read from its folder alone."""

from functools import partial
from pathlib import Path
from typing import Literal, get_args

from robustbench_nas.core.manifest import PlannedStage
from robustbench_nas.core.records import Failure
from robustbench_nas.core.values import Frozen
from robustbench_nas.store.claims import holder
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder

State = Literal["done", "running", "failed", "waiting"]


class StageStatus(Frozen):
    key: str
    label: str
    state: State
    log: Path | None
    holder: str | None = None
    failure: Failure | None = None
    blocked_by: str | None = None
    """The failed stage that a waiting one needs."""
    why_again: str | None = None
    """Why the stored result of a waiting stage no longer counts."""


class RunStatus(Frozen):
    format: Literal[1] = 1
    grid: str
    profile: str | None
    counts: dict[State, int]
    stages: tuple[StageStatus, ...]


def read_status(run: RunFolder) -> RunStatus:
    manifest = run.manifest()
    blockers: dict[str, str] = {}
    counts = dict.fromkeys(get_args(State), 0)
    stages = []
    for planned in manifest.stages:
        blocked_by = next((blockers[parent] for parent in planned.parents if parent in blockers), None)
        stage = _stage_status(planned, run.stage(planned.key), blocked_by)
        if blocker := stage.key if stage.failure else stage.blocked_by:
            blockers[stage.key] = blocker
        counts[stage.state] += 1
        stages.append(stage)
    return RunStatus(grid=manifest.grid, profile=manifest.profile, counts=counts, stages=tuple(stages))


def _stage_status(planned: PlannedStage, folder: StageFolder, blocked_by: str | None) -> StageStatus:
    log = folder.log_file if folder.log_file.exists() else None
    status = partial(StageStatus, key=planned.key, label=planned.label, log=log)
    # The holder is looked up first, so that a stage that ends meanwhile is not taken for a waiting one.
    process = holder(folder)
    if folder.record():
        return status(state="done")
    # A search holds no claim while it waits for its trials.
    trials = (StageFolder(folder.path.with_name(key)) for key in reversed(folder.trial_keys()))
    if process := process or next(filter(None, map(holder, trials)), None):
        return status(state="running", holder=process)
    if failure := folder.failure():
        return status(state="failed", failure=failure)
    return status(state="waiting", blocked_by=blocked_by, why_again=folder.why_unfinished())
