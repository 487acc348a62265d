"""Computing one stage from its stored spec. This is all that a worker does."""

import platform
from collections.abc import Callable
from pathlib import Path

import torch

from robustbench_nas.core.records import Environment, Record
from robustbench_nas.core.version import VERSION
from robustbench_nas.models.borrowing import plain_checkpoints
from robustbench_nas.runtime.devices import hardware_name, pick_device
from robustbench_nas.runtime.self_check import collected_self_checks
from robustbench_nas.stages.context import Context
from robustbench_nas.stages.specs import read_spec
from robustbench_nas.stages.tracer import Tracer
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.training.loop.checkpoints import Checkpoints


def compute_stage(
    run: RunFolder, key: str, *, device: str, data_dir: Path | None, progress: Callable[[float], None]
) -> Record:
    spec, folder = read_spec(run, key), run.stage(key)
    torch.set_num_threads(spec.threads)
    made_from = {parent: digest for parent in spec.parents if (digest := run.stage(parent).digest())}
    checkpoints = Checkpoints(folder.checkpoint_file, made_from=made_from)
    context = Context(run, folder, pick_device(device), data_dir, checkpoints, progress)
    for used in (spec, *(read_spec(run, parent) for parent in spec.parents)):
        Tracer(data_dir).check_unchanged(used)
    with (
        collected_self_checks() as self_checks,
        plain_checkpoints(),
    ):
        result, product, pace, seconds = spec.run(context)
    if product:
        folder.write_digest(product)
    files = [
        file for file in (product, folder.per_image_file, *folder.images_files) if file and file.exists()
    ]
    return Record(
        key=key,
        result=result,
        seconds=checkpoints.seconds() if seconds is None else seconds,
        pace=pace,
        environment=_environment(context.device),
        files={file.name: file.stat().st_size for file in files},
        made_from=made_from,
        self_checks=tuple(self_checks),
    )


def _environment(device: torch.device) -> Environment:
    return Environment.model_validate(
        {
            "device": device.type,
            "hardware": hardware_name(device),
            "threads": torch.get_num_threads(),
            "versions": {
                "rbnas": VERSION,
                "python": platform.python_version(),
                "torch": str(torch.__version__),
            },
        }
    )
