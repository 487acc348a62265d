import cProfile
import io
import os
from pathlib import Path

import pytest
from rich.console import Console

from robustbench_nas.core.errors import InputError
from robustbench_nas.execution import scheduler
from robustbench_nas.store.run_folder import RunFolder
from tests.execution.fakes import calls, execute, key, names, plan

DIAMOND = {
    "a": {"steps": 2},
    "b": {"parents": ["a"]},
    "c": {"parents": ["a"]},
    "d": {"parents": ["b", "c", "c"]},
}
inline_and_parallel = pytest.mark.parametrize("workers", [1, 2])


@inline_and_parallel
def test_each_stage_runs_once_after_its_parents(run, workers):
    plan(run, **DIAMOND)
    summary = execute(run, workers=workers)
    assert (summary.computed, summary.reused, summary.failed, summary.skipped) == (4, 0, {}, [])
    assert "".join(names(run)) in ("abcd", "acbd")
    assert {pid == os.getpid() for _, pid in calls(run)} == {workers == 1}
    assert not run.stage(key("a")).checkpoint_file.exists()


def test_a_second_run_computes_nothing_and_starts_nothing(run, monkeypatch):
    plan(run, **DIAMOND)
    execute(run)
    run.stage(key("a")).checkpoint_file.write_text("left by a kill")
    monkeypatch.setattr("subprocess.Popen", None)
    summary = execute(run, workers=2)
    assert (summary.computed, summary.reused, len(calls(run))) == (0, 4, 4)
    assert not run.stage(key("a")).checkpoint_file.exists()


def test_the_head_of_the_costliest_chain_starts_first(run):
    plan(run, lone={}, head={}, tail={"parents": ["head"]})
    execute(run, costs={"lone": 5, "head": 1, "tail": 10})
    assert names(run) == ["head", "tail", "lone"]


@inline_and_parallel
def test_a_failure_skips_its_dependants_and_the_rest_go_on(run, workers):
    plan(run, **{**DIAMOND, "b": {"parents": ["a"], "do": "crash"}}, e={"parents": ["d"]})
    summary = execute(run, workers=workers)
    assert (summary.computed, list(summary.failed)) == (2, [key("b")])
    assert summary.skipped == [key("d"), key("e")]
    assert run.stage(key("b")).failure() == summary.failed[key("b")]
    assert "Traceback" in run.stage(key("b")).log_file.read_text()

    plan(run, **DIAMOND, e={"parents": ["d"]})
    summary = execute(run)
    assert (summary.computed, summary.reused, summary.failed) == (3, 2, {})
    assert run.stage(key("b")).failure() is None


@pytest.mark.parametrize(
    ("act", "cause", "message"),
    [
        ("diverge", "diverged", "The loss is NaN."),
        ("refuse", "error", "Give more images."),
        ("exit", "error", "SystemExit: 3"),
        ("crash", "error", "ZeroDivisionError: "),
    ],
)
def test_failures_are_told_apart(run, act, cause, message):
    plan(run, a={"do": act})
    failure = execute(run).failed[key("a")]
    assert failure.cause == cause
    assert failure.message.startswith(message)
    assert run.stage(key("a")).record() is None


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("full", ["compute", "log"])
def test_a_full_disk_is_reported_as_one(run, full):
    plan(run, a={"do": "fill_disk"} if full == "compute" else {}, b={})
    if full == "log":
        run.stage(key("a")).log_file.symlink_to("/dev/full")
    summary = execute(run)
    assert summary.failed[key("a")].cause == "disk"
    assert "The disk is full" in summary.failed[key("a")].message
    assert (run.stage(key("a")).record(), summary.computed) == (None, 1)


@inline_and_parallel
def test_all_output_goes_to_each_stages_log(run, workers, capfd):
    plan(run, a={"do": "chatter"}, b={"do": "chatter", "parents": ["a"]})
    execute(run, workers=workers)
    for name in "ab":
        log = run.stage(key(name)).log_file.read_text()
        assert [log.count(f"a {what}") for what in ("print", "complaint", "log line", "warning")] == [1] * 4
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("file", ["model.safetensors", "result.json"])
def test_a_truncated_parent_is_recomputed_alone(run, file):
    plan(run, **DIAMOND)
    execute(run)
    os.truncate(run.stage(key("a")).path / file, 5)
    summary = execute(run)
    assert (summary.computed, summary.reused, names(run)[4:]) == (1, 3, ["a"])


def test_the_record_of_a_damaged_model_cannot_vouch_for_its_successor(run):
    plan(run, a={})
    execute(run)
    model = run.stage(key("a")).model_file
    size = model.stat().st_size
    model.write_bytes(b"")
    plan(run, a={"do": "crash"})
    execute(run)
    model.write_bytes(b"x" * size)
    assert run.stage(key("a")).record() is None


def test_a_newer_record_stops_the_run_before_any_work(run):
    plan(run, a={}, b={})
    run.stage(key("b")).record_file.write_text('{"format": 99}')
    with pytest.raises(InputError, match="Upgrade rbnas"):
        execute(run)
    assert (calls(run), run.stage(key("b")).record_file.read_text()) == ([], '{"format": 99}')


def test_an_interrupt_is_no_failure(run):
    plan(run, a={"do": "interrupt"})
    with pytest.raises(KeyboardInterrupt):
        execute(run)
    assert run.stage(key("a")).failure() is None


def test_two_workers_run_at_once_and_stay_for_later_stages(run):
    later = {f"later{index}": {"parents": ["a", "b"]} for index in range(10)}
    plan(run, a={"meet": "b"}, b={"meet": "a"}, **later)
    assert execute(run, workers=2).computed == 12
    workers = {pid for _, pid in calls(run)}
    assert len(workers) == 2
    for pid in workers:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


def test_native_output_and_crashes_reach_the_log(run, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_LOSSES", 1)
    plan(run, a={"do": "write_natively"}, b={"do": "segfault", "parents": ["a"]})
    assert "signal 11" in execute(run, workers=2).failed[key("b")].message
    assert "native output" in run.stage(key("a")).log_file.read_text()
    assert "Segmentation fault" in run.stage(key("b")).log_file.read_text()


def test_a_stage_that_kills_its_worker_is_retried_a_bounded_number_of_times(run):
    plan(run, a={"do": "die"}, b={"parents": ["a"]}, c={})
    summary = execute(run, workers=2)
    assert names(run).count("a") == scheduler.MAX_LOSSES
    assert (summary.computed, summary.skipped) == (1, [key("b")])
    assert summary.failed[key("a")].cause == run.stage(key("a")).failure().cause == "killed"


def test_only_attempts_that_get_no_further_count(run, monkeypatch):
    monkeypatch.setattr(scheduler, "MAX_LOSSES", 1)
    plan(run, long={"steps": 3, "dies_each_step": True}, stuck={"do": "save_the_same_and_die"})
    summary = execute(run, workers=2)
    assert (summary.computed, list(summary.failed)) == (1, [key("stuck")])
    assert (names(run).count("long"), names(run).count("stuck")) == (4, 2)


def test_workers_that_cannot_start_end_the_run(run, monkeypatch):
    monkeypatch.setattr("robustbench_nas.execution.worker_pool.MAX_FAILED_STARTS", 0)
    plan(run, a={})
    with pytest.raises(ChildProcessError, match=r"2 workers in a row .* exit code 1"):
        execute(run, workers=2, compute="no_such_module:compute")
    assert run.stage(key("a")).failure() is None


def test_off_a_terminal_each_stage_gets_a_plain_line(run):
    plan(run, a={"label": "[bold]a\x1b[2J"}, b={"parents": ["a"], "do": "crash"}, c={"parents": ["b"]})
    output = io.StringIO()
    execute(run, console=Console(file=output, width=20))
    done, *failed = output.getvalue().splitlines()
    assert done.startswith(r"[1/3] [bold]a\x1b[2J: done in 0:")
    assert done.endswith(" left")
    assert failed == [
        r"[3/3] b: failed. ZeroDivisionError: [red]boom\x1b[2J",
        f"Log: {run.stage(key('b')).log_file}",
        "Stages skipped because they need it: 1",
    ]


@pytest.mark.slow
def test_work_grows_linearly_with_the_plan(tmp_path):
    def calls_per_stage(count):
        run = RunFolder(tmp_path / str(count))
        plan(run, **{str(index): {"parents": [str(index // 10)] if index else []} for index in range(count)})
        with cProfile.Profile() as profile:
            assert execute(run).computed == count
        return sum(entry.callcount for entry in profile.getstats()) / count

    calls_per_stage(1)  # Imports happen here.
    assert calls_per_stage(500) < 1.02 * calls_per_stage(50)
