"""Gathering the plans and finished stages of several run folders in one."""

import shutil
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from pathlib import Path

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Manifest
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.claims import ClaimedError, claim
from robustbench_nas.store.joining import PlanJoiner
from robustbench_nas.store.run_folder import RunFolder, read_choices
from robustbench_nas.store.stage_folder import StageFolder

# These belong to a process that is at work in the source folder.
_NOT_COPIED = ("lock", "holder.txt", "checkpoint.pt", ".*.partial")


@dataclass
class Merged:
    plans: list[Manifest]
    copied: int = 0
    present: int = 0
    """Finished stages that the target had already."""
    left_out: list[str] = field(default_factory=list)
    """Stages that a source has finished, but from a parent other than the target's, or with damaged files."""
    busy: list[str] = field(default_factory=list)
    """Stages that are being computed in the target."""


def merge_runs(sources: Sequence[Path], out: Path) -> Merged:
    """Merges into `out`. Nothing is written unless the plans agree, and never anything to a source."""
    if any(path.exists() and not path.is_dir() for path in (out, *out.parents)):
        raise InputError(f"--out {out} cannot be a folder, because a file is in the way.")
    target = RunFolder(out)
    others = {path.resolve(): RunFolder(path) for path in sources}
    is_run = others.pop(out.resolve(), None) or target.manifest_file.exists()
    plans = _joined_plans([*[target] * bool(is_run), *others.values()])
    copier = _Copier(target, list(others.values()), plans)
    for plan in plans:
        target.write_manifest(plan)
    for source in (source for source in others.values() if source.lengths_file.exists()):
        lengths = read_choices(source.lengths_file) | read_choices(target.lengths_file)
        target.add_choices(target.lengths_file, lengths)
    return copier.copy_all()


def _joined_plans(runs: Sequence[RunFolder]) -> list[Manifest]:
    joiner = PlanJoiner(runs)
    grids: dict[str, Manifest] = {}
    lone = []
    for run in runs:
        for plan in run.plans():
            if not plan.tables:
                lone.append(plan)
                continue
            try:
                grids[plan.grid] = joiner.join(grids.pop(plan.grid), plan) if plan.grid in grids else plan
            except InputError as error:
                raise InputError(
                    f"{run.root} ran the grid {plan.grid!r} otherwise than a folder before it: {error} "
                    "Nothing was merged. To keep both, run one of them again under another grid file name."
                ) from None
    return [*lone, *grids.values()]


class _Copier:
    """Copies a stage only with its own parents, since other hardware gives one key other weights."""

    def __init__(self, target: RunFolder, sources: Sequence[RunFolder], plans: list[Manifest]) -> None:
        self.target, self.sources, self.merged = target, sources, Merged(plans)
        self.parents: dict[str, set[str]] = defaultdict(set)
        for stage in (stage for plan in plans for stage in plan.stages):
            self.parents[stage.key].update(stage.parents)
        self.made_from: dict[tuple[RunFolder, str], dict[str, str]] = {}
        """The digests of the parents that each source's finished stages read."""
        for source in sources:
            for key in source.stored_keys():
                if record := source.stage(key).record():
                    self.made_from[source, key] = record.made_from
                    self.parents[key].update(record.made_from)
        self.finished: dict[str, str | None] = {}
        """The digest of each stage that the target has finished."""

    def copy_all(self) -> Merged:
        order = list(TopologicalSorter(self.parents).static_order())
        descendants: Counter[tuple[RunFolder, str]] = Counter()
        for key in reversed(order):
            for source in self.sources:
                if (source, key) in self.made_from:
                    for parent in self.parents[key]:
                        descendants[source, parent] += 1 + descendants[source, key]
        for key in order:
            # Of several versions of a stage, the one on which most finished work rests is worth most.
            sources = sorted(self.sources, key=lambda source: -descendants[source, key])
            try:
                self._bring(key, sources)
            except ClaimedError:
                self.merged.busy.append(key)
        return self.merged

    def _bring(self, key: str, sources: Sequence[RunFolder]) -> None:
        stage = self.target.stage(key)
        if stage.record():
            self.finished[key] = stage.digest(afresh=False)
            self.merged.present += 1
            return
        self._bring_spec(key, sources)
        done = [source for source in sources if (source, key) in self.made_from]
        for source in done:
            if self._has_same_parents(source, key):
                _copy(source.stage(key), stage)
                if stage.record():  # This checks the copy's digest.
                    self.finished[key] = stage.digest(afresh=False)
                    self.merged.copied += 1
                    return
        if done:
            self.merged.left_out.append(key)
        # A failure comes along too, so that a seed which diverged doesn't pass for one that has yet to run.
        for source in sources:
            if source.stage(key).failure() and not stage.failure() and self._has_same_parents(source, key):
                _copy_failure(source.stage(key), stage)

    def _bring_spec(self, key: str, sources: Sequence[RunFolder]) -> None:
        """Copies a stage's spec, even if it is unfinished, since a later merge compares settings by it.

        An unfinished search also needs its list of trials, or cleaning would remove them.
        """
        if trials := [trial for run in (self.target, *sources) for trial in run.stage(key).trial_keys()]:
            self.target.stage(key).write_trial_keys(trials)
        spec = self.target.stage(key).spec_file
        for file in (source.stage(key).spec_file for source in sources):
            if file.exists() and not spec.exists():
                write_atomically(spec, file.read_bytes())

    def _has_same_parents(self, source: RunFolder, key: str) -> bool:
        recorded = self.made_from.get((source, key), {})
        for parent in self.parents[key]:
            used = recorded.get(parent)
            if used is None and (source, parent) in self.made_from:
                used = source.stage(parent).digest(afresh=False)
            if parent not in self.finished or self.finished[parent] != used:
                return False
        return True


def _copy(source: StageFolder, target: StageFolder) -> None:
    with claim(target):
        for outdated in (target.record_file, target.failure_file, target.checkpoint_file):
            outdated.unlink(missing_ok=True)
        skipped = (*_NOT_COPIED, source.record_file.name, source.digest_file.name)
        for file in source.path.rglob("*"):
            if file.is_file() and not any(map(file.match, skipped)):
                copy = target.path / file.relative_to(source.path)
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
        if expected := source.digest(afresh=False):
            target.state_digest(expected)
        # The record comes last, so that an interrupted copy is an unfinished stage.
        write_atomically(target.record_file, source.record_file.read_bytes())


def _copy_failure(source: StageFolder, target: StageFolder) -> None:
    with claim(target):
        if source.log_file.exists() and not target.log_file.exists():
            shutil.copyfile(source.log_file, target.log_file)
        write_atomically(target.failure_file, source.failure_file.read_bytes())
