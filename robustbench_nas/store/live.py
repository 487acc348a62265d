"""The stages that running commands count on, whatever plans other commands store meanwhile."""

import shutil
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from robustbench_nas.store.claims import claim, holder
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder


@contextmanager
def counting_on(run: RunFolder, keys: Iterable[str]) -> Iterator[None]:
    """Marks the stages that a running command needs. The operating system ends the claim if it dies."""
    folder = StageFolder(run.root / "plans" / "live" / uuid.uuid4().hex)
    with ExitStack() as stack:
        with run.plans_locked():
            stack.enter_context(claim(folder))
            folder.write_trial_keys(keys)
        yield
    shutil.rmtree(folder.path, ignore_errors=True)


def live_stages(run: RunFolder) -> set[str]:
    """Returns the stages that running commands need, and removes what ended commands left."""
    keys: set[str] = set()
    with run.plans_locked():
        for folder in map(StageFolder, run.root.glob("plans/live/*")):
            if holder(folder):
                keys.update(folder.trial_keys())
            else:
                shutil.rmtree(folder.path, ignore_errors=True)
    return keys
