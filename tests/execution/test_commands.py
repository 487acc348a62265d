"""Whole commands on quick stages: signals, and two commands on one folder."""

import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from robustbench_nas.core.records import Failure
from robustbench_nas.execution.display import Display
from robustbench_nas.store.claims import claim, holder
from robustbench_nas.store.status import read_status
from tests.execution.fakes import calls, execute, key, names, plan, record, wait_until


@pytest.fixture
def start(run, spawn):
    return lambda workers: spawn(sys.executable, "-m", "tests.execution.fakes", run.root, str(workers))


@pytest.mark.slow
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize(("stop", "code"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_workers_end_with_their_command(run, start, workers, stop, code):
    plan(run, first={}, a={"parents": ["first"], "gate": "go"}, b={"parents": ["first"], "gate": "go"})
    command = start(workers)
    under_way = {"done": 1, "running": workers, "failed": 0, "waiting": 2 - workers}
    wait_until(lambda: read_status(run).counts == under_way)
    os.killpg(command.pid, stop)
    # Workers share the command's standard error, so it closes only when all have gone.
    assert (command.communicate(timeout=30), command.returncode) == (("", ""), code)
    wait_until(lambda: not any(holder(run.stage(key(name))) for name in "ab"), 10)
    assert read_status(run).counts == {"done": 1, "running": 0, "failed": 0, "waiting": 2}
    (run.root / "go").touch()
    assert execute(run).computed == 2


@pytest.mark.slow
def test_two_commands_share_the_work(run, start):
    later = {f"later{index}": {"parents": ["a", "b"], "steps": 1, "pause": 0.02} for index in range(40)}
    plan(run, a={"meet": "b"}, b={"meet": "a"}, **later)
    computed = [int(command.communicate()[0]) for command in (start(1), start(1))]
    assert sum(computed) == len(calls(run)) == len(set(names(run))) == 42
    assert min(computed) > 0


@pytest.mark.parametrize(
    ("ending", "expected"), [("record", (0, 1, 0)), ("failure", (0, 0, 1)), ("nothing", (1, 0, 0))]
)
def test_a_stage_held_elsewhere_is_awaited(run, monkeypatch, ending, expected):
    plan(run, a={})
    stage, awaited = run.stage(key("a")), []
    monkeypatch.setattr(Display, "update", lambda _, running, elsewhere, starting: awaited.append(elsewhere))
    with ThreadPoolExecutor() as threads, claim(stage):
        summary = threads.submit(execute, run)
        wait_until(lambda: any(awaited))
        if ending == "record":
            stage.write_record(record(key("a")))
        if ending == "failure":
            stage.write_failure(Failure(cause="diverged", message=""))
    assert (summary.result().computed, summary.result().reused, len(summary.result().failed)) == expected
