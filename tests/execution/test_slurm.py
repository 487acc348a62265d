import io
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from rich.console import Console

import robustbench_nas as rb
from robustbench_nas.core.errors import InputError
from robustbench_nas.execution.options import SlurmOptions
from robustbench_nas.store.claims import holder
from robustbench_nas.store.run_folder import RunFolder
from tests.execution.fakes import calls, execute, key, names, plan, wait_until

pytest.importorskip("submitit")
pytestmark = [pytest.mark.slurm, pytest.mark.slow, pytest.mark.usefixtures("local_slurm")]


@pytest.fixture(autouse=True)
def quick_polling(monkeypatch):
    monkeypatch.setattr("robustbench_nas.execution.backends.slurm.SQUEUE_SECONDS", 0.3)


def queue_is_empty():
    return not subprocess.check_output(["squeue", "--noheader"])


def job_of(run, name):
    return re.search(r"Slurm job (\d+)", wait_until(lambda: holder(run.stage(key(name)))))[1]


def test_a_few_jobs_run_many_stages_in_a_folder_with_an_awkward_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SQUEUE_PARTITION", "short")
    run = RunFolder(tmp_path / """it's a "run" #1 $(touch x); `touch x` é""")
    many = {f"stage{index}": {"parents": ["a"]} for index in range(30)}
    plan(run, a={"meet": "b"}, b={"meet": "a"}, bad={"do": "diverge"}, child={"parents": ["bad"]}, **many)
    summary = execute(run, workers=2, slurm=SlurmOptions(partition="main", memory_gb=1, account="lab"))
    assert (summary.computed, summary.skipped) == (32, [key("child")])
    assert summary.failed[key("bad")].cause == "diverged"
    assert len({pid for _, pid in calls(run)}) == len(list(run.root.glob("slurm/*/*_log.out"))) == 2
    assert list(tmp_path.iterdir()) == [run.root]
    wait_until(queue_is_empty, 20)


def test_a_cancelled_job_is_replaced(run):
    plan(run, a={"gate": "go"}, b={"parents": ["a"]})
    output = io.StringIO()
    with ThreadPoolExecutor() as threads:
        summary = threads.submit(execute, run, slurm=SlurmOptions(), console=Console(file=output))
        try:
            job = job_of(run, "a")
            wait_until(lambda: names(run))
            subprocess.check_call(["scancel", job])
            wait_until(lambda: len(names(run)) == 2, 25)
        finally:
            (run.root / "go").touch()
    assert (summary.result().computed, names(run)) == (2, ["a", "a", "b"])
    assert f"Slurm job {job} ended (CANCELLED)" in output.getvalue()


def test_a_job_that_times_out_resumes_from_its_checkpoint(run):
    plan(run, a={"steps": 100_000, "pause": 0.1})
    stage, output = run.stage(key("a")), io.StringIO()
    with ThreadPoolExecutor() as threads:
        summary = threads.submit(execute, run, slurm=SlurmOptions(minutes=1), console=Console(file=output))
        try:
            wait_until(stage.checkpoint_file.exists)
            plan(run, a={"gate": "go"})
            # Slurm looks at time limits every 30 seconds, so there is no point in waiting out the minute too.
            subprocess.check_call(["scontrol", "update", f"JobId={job_of(run, 'a')}", "EndTime=now+2"])
            wait_until(lambda: len(names(run)) == 2)
            assert int(stage.checkpoint_file.read_text()) > 1
        finally:
            (run.root / "go").touch()
    assert summary.result().computed == 1
    assert "ended (TIMEOUT)" in output.getvalue()


def test_an_interrupt_cancels_running_and_waiting_jobs(run, monkeypatch):
    def interrupt_once_running(*_):
        if names(run):
            raise KeyboardInterrupt

    monkeypatch.setattr("robustbench_nas.execution.display.Display.update", interrupt_once_running)
    plan(run, a={"gate": "never"}, b={"gate": "never"})
    with pytest.raises(KeyboardInterrupt):
        execute(run, workers=2, slurm=SlurmOptions(memory_gb=6))
    wait_until(queue_is_empty, 20)
    assert (names(run), holder(run.stage(key("a")))) == (["a"], None)


def test_a_refusal_after_the_first_job_does_not_end_the_run(run, monkeypatch):
    from robustbench_nas.execution.backends.slurm_cluster import Cluster, RefusedError

    def refuse(*_):
        raise RefusedError("Too many jobs.")

    def submit_once(*arguments):
        monkeypatch.setattr(Cluster, "submit", refuse)
        return submit(*arguments)

    submit = Cluster.submit
    monkeypatch.setattr(Cluster, "submit", submit_once)
    plan(run, a={"steps": 1, "pause": 3}, b={})
    assert execute(run, workers=2, slurm=SlurmOptions()).computed == 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (SlurmOptions(partition="nowhere"), "invalid partition"),
        (SlurmOptions(gpus=1), "(?i)invalid generic resource|node configuration"),
        (SlurmOptions(partition="short", minutes=6), "Lower --time-limit"),
    ],
)
def test_jobs_that_can_never_run_are_bad_input(run, options, message):
    plan(run, a={})
    with pytest.raises(InputError, match=message):
        execute(run, slurm=options)
    wait_until(queue_is_empty, 20)


@pytest.mark.parametrize("name", ["100%j", "back\\slash", "two\nlines"])
def test_a_folder_that_slurm_would_misread_is_refused(tmp_path, name):
    run = RunFolder(tmp_path / name)
    plan(run, a={})
    with pytest.raises(InputError, match="Choose another --out"):
        execute(run, slurm=SlurmOptions())


def test_a_searchs_trials_run_as_jobs_and_give_the_search_of_one_process(tmp_path):
    def search(folder, **where):
        trials = {"space": "residual:max_multiply_adds=1e5", "scorer": "training:images=64", "trials": 8}
        grid = {
            "dataset": "digits",
            "eps": 0.1,
            "test_images": 8,
            "ranking_attack": "fgsm",
            "attacks": ["fgsm"],
        }
        grid |= {"strategies": ["surrogate"], "search": trials, "train": {"epochs": 1, "epoch_images": 16}}
        rb.bench(grid, out=tmp_path / folder, device="cpu", progress=False, **where)
        (stage,) = (tmp_path / folder).glob("stages/search-*")
        return RunFolder(tmp_path / folder).stage(stage.name).record().result

    assert search("jobs", workers=2, slurm={"partition": "main"}) == search("inline", workers=1)
    assert len(list(tmp_path.glob("jobs/slurm/*/*_log.out"))) >= 2


def test_a_training_runs_as_a_job_of_two_tasks_and_the_attacks_in_jobs_of_one(tmp_path):
    train = {"epochs": 2, "epoch_images": 256, "batch_size": 32, "optimizer": "sgd", "lr": 0.05}
    grid = {
        "dataset": "digits",
        "eps": 0.3,
        "norm": "l2",
        "models": ["lenet:width=0.1"],
        "ranking_attack": "fgsm",
        "train": train,
    }
    shared = rb.bench(
        grid | {"processes": 2}, out=tmp_path / "two", device="cpu", workers=1, slurm={}, progress=False
    )
    rb.bench(grid, out=tmp_path / "one", device="cpu", workers=1, progress=False)
    assert {record["status"] for record in shared.records()} == {"done"}
    two, one = (rb.load_model(tmp_path / name).state_dict() for name in ("two", "one"))
    torch.testing.assert_close(two, one, rtol=0, atol=1e-5)
    assert (
        RunFolder(tmp_path / "two").stage(shared.leaderboard[0].rows[0].models[0]).record().result.processes
        == 2
    )
    scripts = [file.read_text() for file in tmp_path.glob("two/slurm/*/*_submission.sh")]
    assert {re.search(r"ntasks-per-node=(\d)", script)[1] for script in scripts} == {"1", "2"}
    wait_until(queue_is_empty, 20)
