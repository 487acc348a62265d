import json
import os
import subprocess
import sys

import pytest
import typer
from typer.testing import CliRunner

from robustbench_nas.cli import reports
from robustbench_nas.core.errors import InputError
from tests.reporting.runs import paper_like

app = typer.Typer()
app.command()(reports.leaderboard)
app.command()(reports.report)


def test_leaderboard_prints_text_or_json_alone_and_writes_nothing(tmp_path):
    paper_like(tmp_path, seeds=1).save()
    assert "Worst case" in CliRunner().invoke(app, ["leaderboard", str(tmp_path)]).stdout
    printed = json.loads(CliRunner().invoke(app, ["leaderboard", str(tmp_path), "--json"]).stdout)
    assert len(printed["leaderboard"][0]["rows"]) == 18
    assert not (tmp_path / "report").exists()


def test_a_folder_without_a_run_is_bad_input(tmp_path):
    assert isinstance(CliRunner().invoke(app, ["report", str(tmp_path)]).exception, InputError)
    assert not list(tmp_path.iterdir())


@pytest.mark.figures
@pytest.mark.slow
def test_report_gives_the_same_bytes_in_any_process_and_imports_no_torch(tmp_path):
    paper_like(tmp_path, seeds=2).save()
    script = (
        "import sys, pathlib; from robustbench_nas.cli.reports import report;"
        "report(pathlib.Path(sys.argv[1]));"
        "assert 'torch' not in sys.modules"
    )

    def written(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        subprocess.run([sys.executable, "-c", script, tmp_path], env=environment, check=True)
        return {file.name: file.read_bytes() for file in (tmp_path / "report").rglob("*.*")}

    first = written("1")
    assert {"table4.tex", "index.html", "cells-1.svg", "trade-offs-1.pdf"} <= first.keys()
    assert written("2") == first
