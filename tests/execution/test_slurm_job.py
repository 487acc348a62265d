import math

from robustbench_nas.execution.backends import slurm_job
from robustbench_nas.execution.backends.mailbox import Mailbox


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
