"""One try at one stage: claim it, compute it, and store its record or its failure."""

import logging
import pkgutil
import traceback
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import partial

from robustbench_nas.core.errors import (
    DeviceError,
    DiskFullError,
    DivergedError,
    InputError,
    PluginError,
    UselessModelError,
    is_disk_full,
)
from robustbench_nas.core.manifest import StagesNeededError
from robustbench_nas.core.records import Failure, Record
from robustbench_nas.execution.messages import Assignment, Report, retired
from robustbench_nas.store.claims import ClaimedError, claim, this_process
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder

MAX_MESSAGE_LENGTH = 2000
# A plugin that calls sys.exit fails its own stage, not the run.
STAGE_ERRORS = (Exception, SystemExit)
_DEVICE_FAULTS = (
    "busy or unavailable",
    "uncorrectable ECC error",
    "no CUDA-capable device",
    "CUDA driver initialization failed",
)

logger = logging.getLogger("robustbench_nas")


def attempt(assignment: Assignment, run: RunFolder, key: str, progress: Callable[[float], None]) -> Report:
    stage = run.stage(key)
    compute = partial(_compute, assignment, run, key, progress)
    try:
        with claim(stage):
            return (
                Report(event="reused")
                if stage.record()
                else _compute_and_store(stage, compute, assignment.device)
            )
    except ClaimedError:
        return Report(event="claimed")
    except (OSError, InputError) as error:
        return Report(event="failed", failure=describe_error(error))


def _compute(assignment: Assignment, run: RunFolder, key: str, progress: Callable[[float], None]) -> Record:
    function, device = pkgutil.resolve_name(assignment.compute), assignment.device
    compute = partial(function, run, key, device=device, data_dir=assignment.data_dir, progress=progress)
    if device == "cpu":
        return compute()
    from robustbench_nas.runtime.devices import free_memory, pick_device, selected  # torch takes seconds.

    try:
        with selected(pick_device(device)):
            return compute()
    finally:
        with suppress(RuntimeError):  # After some errors, every call of CUDA's fails.
            free_memory(pick_device(device))


def unfit(device: str) -> Report | None:
    """A worker proves its device before it takes work."""
    if device == "cpu":
        return None
    from robustbench_nas.runtime.devices import pick_device, why_unfit

    try:
        reason = why_unfit(pick_device(device))
    except InputError as error:
        reason = str(error).rstrip(".")
    return retired(device, reason) if reason else None


def blames_the_device(device: str, error: BaseException) -> Report | None:
    """Another program may take a GPU, or fill it, after the worker has proved it."""
    if device == "cpu":
        return None
    if any(fault in str(error) for fault in _DEVICE_FAULTS):
        return retired(device, str(error).splitlines()[0])
    from robustbench_nas.runtime.devices import free_memory, pick_device, why_full
    from robustbench_nas.runtime.memory import is_out_of_memory

    if not is_out_of_memory(error):
        return None
    traceback.clear_frames(error.__traceback__)  # The stage's own tensors must not count.
    with suppress(RuntimeError):
        free_memory(pick_device(device))
        if reason := why_full(pick_device(device)):
            return retired(device, reason)
    return None


def describe_error(error: BaseException) -> Failure:
    if is_disk_full(error):
        explained = DiskFullError(error.errno, error.strerror, error.filename)
        return Failure(cause="disk", message=_storable(str(explained)))
    speaks_for_itself = isinstance(
        error, DeviceError | DivergedError | InputError | PluginError | UselessModelError
    )
    message = _storable(str(error) if speaks_for_itself else f"{type(error).__name__}: {error}")
    return Failure(cause="diverged" if isinstance(error, DivergedError) else "error", message=message)


def _storable(text: str) -> str:
    return text[:MAX_MESSAGE_LENGTH].encode(errors="backslashreplace").decode()


def _compute_and_store(stage: StageFolder, compute: Callable[[], Record], device: str) -> Report:
    try:
        stage.failure_file.unlink(missing_ok=True)
        # A record whose model was damaged must not come to vouch for the new model.
        stage.record_file.unlink(missing_ok=True)
        with _output_to_log(stage):
            logger.info("Started by %s", this_process())
            record = compute()
            logger.info("Finished")
        stage.write_record(record)
    except StagesNeededError as needed:
        return Report(event="waiting", fraction=needed.fraction, needs=tuple(needed.stages))
    except STAGE_ERRORS as error:
        if report := blames_the_device(device, error):
            return report
        failure = describe_error(error)
        # On a full disk this fails too, and the report alone carries the news.
        with suppress(OSError):
            stage.write_failure(failure)
        return Report(event="failed", failure=failure)
    stage.checkpoint_file.unlink(missing_ok=True)
    return Report(event="computed")


@contextmanager
def _output_to_log(stage: StageFolder) -> Iterator[None]:
    with (
        stage.log_file.open("a", buffering=1, encoding="utf-8", errors="backslashreplace") as log,
        redirect_stdout(log),
        redirect_stderr(log),
        warnings.catch_warnings(),  # Each stage's log gets a warning, not the first one's alone.
    ):
        handler = logging.StreamHandler(log)
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
        level, propagate = logger.level, logger.propagate
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        logger.propagate = False
        try:
            yield
        except StagesNeededError:
            raise
        except STAGE_ERRORS:
            traceback.print_exc()
            raise
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
            logger.propagate = propagate
