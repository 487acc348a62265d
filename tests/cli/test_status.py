import json
import subprocess
import sys

import pytest

from robustbench_nas.cli import status as status_module
from robustbench_nas.cli.status import status
from robustbench_nas.store.claims import claim
from robustbench_nas.store.run_folder import RunFolder
from tests.execution.fakes import execute, key, plan


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path)
    specs = {
        "good": {},
        "bad": {"do": "crash", "label": "[red]bad\x07"},
        "child": {"parents": ["good", "bad"]},
        "grandchild": {"parents": ["child"]},
    }
    plan(run, **specs)
    execute(run)
    plan(run, **specs, new={})
    return run


def test_json_has_every_stage(run, capsys):
    with claim(run.stage(key("new"))):
        status(run.root, json=True)
    shown = json.loads(capsys.readouterr().out)
    assert shown["counts"] == {"done": 1, "running": 1, "failed": 1, "waiting": 2}
    good, bad, child, grandchild, new = shown["stages"]
    assert (good["state"], good["log"]) == ("done", str(run.stage(key("good")).log_file))
    assert (bad["state"], bad["failure"]["cause"]) == ("failed", "error")
    assert child["blocked_by"] == grandchild["blocked_by"] == key("bad")
    assert (new["state"], new["log"], new["holder"][:7]) == ("running", None, "process")


def test_text_gives_the_failure_and_its_log_as_plain_text(run, capsys):
    status(run.root)
    assert capsys.readouterr().out.splitlines() == [
        "fakes: 1 done, 0 running, 1 failed, 3 waiting",
        "",
        r"Failed (error): [red]bad\x07",
        r"  ZeroDivisionError: [red]boom\x1b[2J",
        "  Stages waiting for it: 2",
        f"  Log: {run.stage(key('bad')).log_file}",
        "",
        "No stage is running. If its command has ended, run it again to go on.",
    ]


def test_a_long_list_is_cut_and_says_so(run, capsys, monkeypatch):
    monkeypatch.setattr(status_module, "MAX_LISTED", 2)
    plan(run, **{name: {"do": "diverge"} for name in "abcde"})
    execute(run)
    status(run.root)
    shown = capsys.readouterr().out
    assert shown.count("Failed (diverged)") == 2
    assert "3 more failed" in shown


def test_status_needs_no_torch(run):
    code = (
        "import pathlib, sys; from robustbench_nas.cli.status import status; "
        "status(pathlib.Path(sys.argv[1])); sys.exit('torch' in sys.modules)"
    )
    assert "1 done" in subprocess.check_output([sys.executable, "-c", code, run.root], text=True)
