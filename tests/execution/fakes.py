"""Quick stages with no torch. Each one does what its spec file says."""

import ctypes
import io
import json
import logging
import os
import signal
import sys
import time
import warnings
from pathlib import Path

from rich.console import Console

from robustbench_nas.core.errors import DivergedError, InputError
from robustbench_nas.core.manifest import Manifest, PlannedStage
from robustbench_nas.core.records import Environment, Record
from robustbench_nas.core.results import ModelResult
from robustbench_nas.core.values import digest
from robustbench_nas.execution.options import Execution
from robustbench_nas.execution.scheduler import run_stages
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.run_folder import RunFolder

COMPUTE = "tests.execution.fakes:compute"


def key(name):
    return f"train-{digest(name)}"


def plan(run, **specs):
    """Write a run folder whose stages are given as name={"parents": [names], ...}."""
    stages = []
    for name, spec in specs.items():
        folder = run.stage(key(name))
        folder.path.mkdir(parents=True, exist_ok=True)
        folder.spec_file.write_text(json.dumps({"name": name, **spec}))
        parents = tuple(map(key, spec.get("parents", ())))
        stages.append(PlannedStage(key=key(name), label=spec.get("label", name), parents=parents))
    run.write_manifest(manifest(stages))
    return stages


def manifest(stages=()):
    return Manifest(
        grid="fakes", profile=None, grid_digest="0", command="test", reduced=None, tables=(), stages=stages
    )


def record(stage_key, **files):
    environment = Environment(device="cpu", hardware="none", threads=1, versions={})
    return Record(
        key=stage_key, result=ModelResult(parameters=1), seconds=0, environment=environment, files=files
    )


def execute(run, *, workers=1, slurm=None, costs=None, console=None, compute=COMPUTE):
    stages = run.manifest().stages
    return run_stages(
        run,
        stages,
        Execution(device="cpu", workers=workers, slurm=slurm),
        costs={stage.key: (costs or {}).get(stage.label, 1.0) for stage in stages},
        console=console or Console(file=io.StringIO()),
        compute=compute,
    )


def calls(run):
    """The name and process of each call of `compute`, in order."""
    journal = run.root / "calls"
    lines = journal.read_text().splitlines() if journal.exists() else []
    return [(name, int(pid)) for name, pid in map(str.split, lines)]


def names(run):
    return [name for name, _ in calls(run)]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)
    return value


def compute(run, stage_key, *, device, data_dir, progress):
    folder = run.stage(stage_key)
    spec = json.loads(folder.spec_file.read_text())
    with (run.root / "calls").open("a") as journal:
        journal.write(f"{spec['name']} {os.getpid()}\n")
    inputs = [run.stage(key(parent)).model_file.read_text() for parent in spec.get("parents", ())]
    if "meet" in spec:
        wait_until(lambda: spec["meet"] in names(run))
    if "gate" in spec:
        wait_until((run.root / spec["gate"]).exists)
    if "do" in spec:
        ACTS[spec["do"]](folder, progress)
    steps = spec.get("steps", 0)
    done = int(folder.checkpoint_file.read_text()) if folder.checkpoint_file.exists() else 0
    for step in range(done + 1, steps + 1):
        time.sleep(spec.get("pause", 0))
        write_atomically(folder.checkpoint_file, str(step))
        progress(step / steps)
        if spec.get("dies_each_step"):
            die()
    write_atomically(folder.model_file, digest([spec["name"], inputs]))
    return record(stage_key, **{folder.model_file.name: folder.model_file.stat().st_size})


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def save_the_same_and_die(folder, progress):
    write_atomically(folder.checkpoint_file, "0")
    progress(0.5)
    die()


def chatter(*_):
    print("a print")
    print("a complaint", file=sys.stderr)
    logging.getLogger("robustbench_nas.training").info("a log line")
    warnings.showwarning = lambda message, *_: print(message, file=sys.stderr)  # pytest records warnings
    warnings.warn("a warning", stacklevel=1)


def raising(error):
    def act(*_):
        raise error

    return act


def fill_disk(folder, _):
    with open("/dev/full", "wb", buffering=0) as full:  # noqa: PTH123
        full.write(b"x")


ACTS = {
    "crash": raising(ZeroDivisionError("[red]boom\x1b[2J")),
    "diverge": raising(DivergedError("The loss is NaN.")),
    "refuse": raising(InputError("Give more images.")),
    "exit": raising(SystemExit(3)),
    "interrupt": raising(KeyboardInterrupt()),
    "fill_disk": fill_disk,
    "die": die,
    "save_the_same_and_die": save_the_same_and_die,
    "segfault": lambda *_: ctypes.string_at(0),
    "chatter": chatter,
    "write_natively": lambda *_: os.write(1, b"native output\n"),
}


if __name__ == "__main__":
    root, workers = sys.argv[1:]
    try:
        print(execute(RunFolder(Path(root)), workers=int(workers)).computed)
    except KeyboardInterrupt:
        sys.exit(130)
