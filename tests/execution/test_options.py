import pytest
import torch

from robustbench_nas.core.errors import InputError
from robustbench_nas.execution.options import Execution, SlurmOptions, check_execution, worker_devices
from robustbench_nas.execution.scheduler import _choose_workers


@pytest.mark.parametrize(
    ("cores", "threads", "asked", "expected"),
    [(2, 1, None, 2), (12, 4, None, 3), (2, 4, None, 1), (128, 1, None, 8), (2, 1, 5, 5)],
)
def test_cpu_workers_fill_the_cores(monkeypatch, cores, threads, asked, expected):
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(cores), raising=False)
    assert worker_devices(Execution(device="cpu", workers=asked, threads=threads)) == ["cpu"] * expected


@pytest.mark.parametrize(
    ("name", "picked", "asked", "expected"),
    [
        ("auto", "cuda", None, ["cuda:0", "cuda:1"]),
        ("cuda", "cuda:0", 3, ["cuda:0", "cuda:1", "cuda:0"]),
        ("cuda:1", "cuda:1", None, ["cuda:1"]),
        ("auto", "mps", None, ["mps"]),
    ],
)
def test_each_gpu_gets_a_worker(monkeypatch, name, picked, asked, expected):
    monkeypatch.setattr("robustbench_nas.runtime.devices.pick_device", lambda _: torch.device(picked))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    assert worker_devices(Execution(device=name, workers=asked)) == expected


@pytest.mark.parametrize(
    ("execution", "message"),
    [
        (Execution(workers=0), "--workers must be from 1"),
        (Execution(workers=10**6), "--workers must be from 1"),
        (Execution(device="gpu0"), "gpu0"),
        (Execution(device="mps", slurm=SlurmOptions()), "auto, cpu or cuda"),
        (Execution(device="cuda", slurm=SlurmOptions()), "--gpus 1"),
    ],
)
def test_bad_settings_are_refused(execution, message):
    with pytest.raises(InputError, match=message):
        check_execution(execution)


@pytest.mark.parametrize(("submitit", "message"), [(None, r"\[slurm\]"), (True, "sbatch is not on the PATH")])
def test_what_slurm_lacks_is_named(monkeypatch, tmp_path, submitit, message):
    monkeypatch.setattr("robustbench_nas.execution.options.find_spec", lambda _: submitit)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(InputError, match=message):
        check_execution(Execution(slurm=SlurmOptions()))


@pytest.mark.parametrize("field", ["partition", "account", "qos", "constraint"])
def test_names_cannot_leave_their_line_of_a_job_script(field):
    for text in ("gpu\necho", "gpu\n", "gpu --exclusive", "it's", "$(date)", ""):
        with pytest.raises(InputError, match=f"not a Slurm {field}"):
            SlurmOptions(**{field: text})
    for text in ("gpu-a100,gpu_h100", "[a100|h100]&ib", "abc@v100"):
        assert getattr(SlurmOptions(**{field: text}), field) == text


@pytest.mark.parametrize("options", [{"minutes": 0}, {"gpus": -1}, {"memory_gb": 0}])
def test_amounts_have_limits(options):
    with pytest.raises(InputError, match="must be from"):
        SlurmOptions(**options)


def test_a_gpu_type_is_one_word_and_needs_a_gpu():
    for text in ("a100\necho", "a100:2", "$(date)", ""):
        with pytest.raises(InputError, match="not a Slurm GPU type"):
            SlurmOptions(gpus=1, gpu_type=text)
    with pytest.raises(InputError, match="--gpus 1"):
        SlurmOptions(gpu_type="a100")


def test_a_job_asks_for_its_kind_of_gpu_and_must_use_it(run, tmp_path, monkeypatch):
    pytest.importorskip("submitit")
    for tool, script in (("sbatch", "echo Submitted batch job 1"), ("srun", ""), ("scancel", "")):
        (tmp_path / tool).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / tool).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    execution = Execution(slurm=SlurmOptions(gpus=2, gpu_type="a100_3g.40gb"))
    workers = _choose_workers(run, execution, "module:compute", set())[1]
    workers.launch(0)
    (script,) = run.root.glob("slurm/*/1_submission.sh")
    assert "#SBATCH --gpus-per-node=a100_3g.40gb:2\n" in script.read_text()
    assert workers._assignment.device == "cuda"
    script.unlink()
    _choose_workers(run, Execution(slurm=SlurmOptions(gpus=1, nodes=2)), "module:compute", {8})[8].launch(0)
    (script,) = run.root.glob("slurm/*/1_submission.sh")
    assert all(
        line in script.read_text()
        for line in ("--nodes=2", "--ntasks-per-node=4", "--gpus-per-node=4", "--kill-on-bad-exit")
    )
