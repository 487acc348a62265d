import errno
import os
import tempfile
from pathlib import Path

import pytest
import torch

import robustbench_nas as rb
from robustbench_nas.core.errors import DiskFullError
from robustbench_nas.data.checking import images_from
from robustbench_nas.store.cleaning import remove_stages, unused_stages
from robustbench_nas.store.run_folder import RunFolder
from tests.store.stages import key, plan, snapshot, store

GRID = {
    "dataset": "digits",
    "eps": 0.1,
    "test_images": 5,
    "models": ["lenet:width=0.1"],
    "defenses": ["standard"],
    "ranking_attack": "fgsm",
    "train": {"epochs": 1, "epoch_images": 32, "held_out": 0},
}


def full(*_, **__):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


@pytest.mark.parametrize(
    "call",
    [
        lambda out: rb.train("lenet:width=0.1", dataset="digits", eps=0.1, out=out, progress=False),
        lambda out: rb.compare_strategies(strategies=["random"], budget=2, seeds=5, out=out),
    ],
)
def test_a_folder_that_cannot_be_made(tmp_path, monkeypatch, call):
    monkeypatch.setattr(Path, "mkdir", full)
    with pytest.raises(DiskFullError, match=r"The disk is full.*Free some space"):
        call(tmp_path / "run")


def test_a_report_that_cannot_be_written_loses_no_result(tmp_path, monkeypatch):
    mkdir = Path.mkdir

    def full_for_reports(path, *arguments, **options):
        return full() if "report" in path.parts else mkdir(path, *arguments, **options)

    monkeypatch.setattr(Path, "mkdir", full_for_reports)
    with pytest.raises(DiskFullError, match="The disk is full") as error:
        rb.bench(GRID, out=tmp_path, workers=1, progress=False)
    assert error.value.errno == errno.ENOSPC
    assert [record["attack"] for record in rb.load_report(tmp_path).records()] == [
        "clean",
        "fgsm",
        "worst case",
    ]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_images_that_wait_in_a_temporary_file(monkeypatch):
    monkeypatch.setattr(tempfile, "TemporaryFile", lambda: Path("/dev/full").open("r+b"))  # noqa: SIM115
    with pytest.raises(DiskFullError, match="TMPDIR"):
        images_from([(torch.rand(1, 4, 4), 0)] * 3, most_bytes=0)


def test_cleaning_needs_no_space(tmp_path, monkeypatch):
    run = RunFolder(tmp_path)
    run.write_manifest(plan("grid", "used"))
    kept = snapshot(store(run, "used").path)
    store(run, "unused", b"weights")
    monkeypatch.setattr(Path, "write_text", full)
    monkeypatch.setattr(os, "fsync", full)
    assert [stage.key for stage in remove_stages(run, unused_stages(run))] == [key("unused")]
    assert snapshot(run.stage(key("used")).path) == kept
