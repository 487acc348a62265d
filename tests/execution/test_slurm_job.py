import math

import pytest

from robustbench_nas.execution.backends import slurm_job
from robustbench_nas.execution.backends.mailbox import Mailbox
from robustbench_nas.execution.messages import Assignment, Report


def test_a_line_is_collected_once_and_only_when_whole(tmp_path):
    file = tmp_path / "box"
    box = Mailbox(file)
    file.write_bytes("é\nhal".encode())
    assert (box.collect(), box.collect()) == (["é"], [])
    box.post("f")
    assert box.collect() == ["half"]


def test_a_job_leaves_when_idle_or_late(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm_job, "IDLE_SECONDS", 0.3)
    orders = Mailbox(tmp_path / "orders")
    for until, expected in ((math.inf, ["a", "b"]), (-math.inf, ["a"])):
        orders.post("a\nb")
        assert list(slurm_job.take_orders(orders, until=until)) == expected


def test_a_task_with_a_bad_gpu_ends_its_job_before_the_team_meets(tmp_path, monkeypatch):
    monkeypatch.setattr(slurm_job.signal, "signal", lambda *_: None)
    for name, value in {"PROCID": "1", "NTASKS": "2", "LOCALID": "99"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assignment, box = (
        Assignment(root=tmp_path, device="cuda", data_dir=None, compute=""),
        Mailbox(tmp_path / "box"),
    )
    with pytest.raises(SystemExit):
        slurm_job.work_in_job(assignment, box, box, 1, box)
    (report,) = map(Report.model_validate_json, box.collect())
    assert report.event == "retired" and "cuda:99 is left out" in report.failure.message
