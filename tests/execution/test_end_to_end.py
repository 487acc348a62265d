"""The real command on a tiny grid. However it is run or mistreated, it must give the same figures."""

import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.status import read_status
from tests.execution.fakes import wait_until

pytestmark = pytest.mark.slow

GRID = Path(__file__).with_name("tiny_grid.toml")
BENCH = [sys.executable, "-m", "robustbench_nas", "bench", "--grid", GRID, "--device", "cpu"]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    run = RunFolder(tmp_path_factory.mktemp("inline"))
    subprocess.run([*BENCH, "--out", run.root, "--workers", "1"], check=True)
    assert len({getattr(record.result, "correct", None) for record in records(run).values()}) > 5
    return run


@pytest.fixture
def bench(run, spawn):
    return lambda *options: spawn(*BENCH, "--out", run.root, *options)


def records(run):
    return {stage.key: run.stage(stage.key).record() for stage in run.manifest().stages}


def figures(run):
    """Every trial, epoch and image's outcome, and every byte of every model."""
    return {
        key: (record.result, [(run.stage(key).path / name).read_bytes() for name in record.files])
        for key, record in records(run).items()
    }


def finish(command, code=0):
    _, messages = command.communicate(timeout=600)
    assert command.returncode == code, messages
    assert "Traceback" not in messages
    return messages


def computed(messages):
    return int(re.search(r"(\d+) computed", messages)[1])


def stages(run, state):
    everything = read_status(run).stages if run.manifest_file.exists() else ()
    return [stage for stage in everything if stage.state == state]


def checkpointed(run, kind):
    """A running stage of this kind that has saved some of its work."""
    running = (stage for stage in stages(run, "running") if stage.key.startswith(kind))
    return next((stage for stage in running if run.stage(stage.key).checkpoint_file.exists()), None)


def test_two_workers(run, bench, reference):
    assert computed(finish(bench("--workers", "2"))) == len(records(reference))
    assert figures(run) == figures(reference)


def test_two_commands_at_once(run, bench, reference):
    commands = [bench("--workers", "1") for _ in range(2)]
    assert sum(computed(finish(command)) for command in commands) == len(records(reference))
    assert figures(run) == figures(reference)


@pytest.mark.slurm
@pytest.mark.usefixtures("local_slurm")
def test_slurm_with_a_job_cancelled_in_mid_run(run, bench, reference):
    command = bench("--executor", "slurm", "--partition", "main", "--time-limit", "10", "--workers", "2")
    job = wait_until(lambda: checkpointed(run, "search")).holder.rpartition("Slurm job ")[2]
    subprocess.check_call(["scancel", job])
    assert f"Slurm job {job} ended (CANCELLED)" in finish(command)
    assert figures(run) == figures(reference)


def test_ctrl_c_then_truncated_files(run, bench, reference):
    shutil.copytree(reference.root, run.root)
    search, training = (next(run.root.glob(f"stages/{kind}-*")) for kind in ("search", "train"))
    os.truncate(search / "result.json", 100)
    os.truncate(training / "model.safetensors", 1000)

    command = bench("--workers", "2")
    wait_until(lambda: checkpointed(run, "search"))
    os.killpg(command.pid, signal.SIGINT)
    finish(command, 130)
    assert stages(run, "running") == stages(run, "failed") == []

    os.truncate(search / "checkpoint.pt", 1000)
    assert computed(finish(bench("--workers", "1"))) in (1, 2)
    assert "checkpoint is damaged" in (search / "log.txt").read_text()
    assert figures(run) == figures(reference)


def test_a_full_disk(run, bench, spawn, reference, tmp_path):
    small = tmp_path / "small"
    small.mkdir()
    mount = 'mount -t tmpfs -o size=400k small "$0"'
    shell = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if not shutil.which("unshare") or subprocess.run([*shell, mount, small]).returncode:
        pytest.skip("needs to mount a small disk in a namespace of its own")
    # The disk ends with the namespace, so what it holds is copied to a roomy one.
    script = f'roomy=$1; shift; {mount} && "$@"; code=$?; cp -r "$0" "$roomy"; exit $code'
    command = spawn(*shell, script, small, run.root, *BENCH, "--out", small, "--workers", "1")
    assert "The disk is full" in finish(command, 1)
    assert stages(run, "waiting")
    assert not list(run.root.rglob("*.partial"))
    finish(bench("--workers", "1"))
    assert figures(run) == figures(reference)


def test_twenty_kills(run, bench, reference):
    # Moments are counted in log lines, so that they fall all through the run on a machine of any speed.
    chance, lines = random.Random(0), log_lines(reference)
    moments = sorted(chance.sample(range(len(lines) - len(records(reference))), 20))
    victims = chance.sample(["command"] * 5 + ["worker"] * 15, 20)
    command, finished = bench("--workers", "2"), {}
    for moment, victim in zip(moments, victims, strict=True):
        while not (len(lines & log_lines(run)) >= moment and kill(victim, command, run, chance)):
            if command.poll() is not None:
                assert command.returncode, "the run ended before the last kill"
                command = bench("--workers", "2")
            time.sleep(chance.uniform(0, 0.1))
        now = result_files(run)
        assert finished.items() <= now.items()
        finished = now
    command.communicate(timeout=600)
    if command.returncode:
        finish(bench("--workers", "1"))
    assert finished.items() <= result_files(run).items()
    assert figures(run) == figures(reference)
    assert not [*run.root.rglob("*.partial"), *run.root.rglob("checkpoint.pt")]
    resumed = {key.partition("-")[0] for key, line in log_lines(run) if line.startswith("Resuming")}
    assert resumed == {"search", "train"}


def log_lines(run):
    """Trials, epochs and ends of stages, without their times."""
    return {
        (log.parent.name, line.split(" ", 2)[-1])
        for log in run.root.glob("stages/*/log.txt")
        for line in log.read_text().splitlines()
        if "Started by" not in line
    }


def result_files(run):
    """A result that was computed again would differ in its seconds."""
    return {stage.key: run.stage(stage.key).record_file.read_bytes() for stage in stages(run, "done")}


def kill(victim, command, run, chance):
    """Whether the kill met work in progress."""
    if not (running := stages(run, "running")):
        return False
    if victim == "command":
        command.kill()
        command.communicate(timeout=60)  # This also awaits the workers, which share its pipes.
        return True
    stage = chance.choice(running)
    try:
        os.kill(int(re.match(r"process (\d+)", stage.holder)[1]), signal.SIGKILL)
    except ProcessLookupError:  # A status is a snapshot, and can name a worker that has just ended.
        return False
    wait_until(lambda: stage.holder not in {other.holder for other in stages(run, "running")})
    return True
