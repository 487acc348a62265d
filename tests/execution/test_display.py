import io
import re
import sys
from unittest.mock import Mock

from rich.console import Console

from robustbench_nas.core.manifest import PlannedStage
from robustbench_nas.execution import display
from robustbench_nas.execution.forecast import Forecast
from tests.execution.fakes import execute, key, plan


def test_bars_fit_80_columns_and_labels_stay_text():
    stages = [PlannedStage(key=key(index), label="[red]\x07" + "long " * 30) for index in range(15)]
    keys = [stage.key for stage in stages]
    forecast = Forecast(dict.fromkeys(keys, 1.0), 15, iter([0, 100]).__next__)
    forecast.start(keys[0], resumed=False)
    forecast.advance(keys[0], 0.25)
    console = Console(file=io.StringIO(), force_terminal=True, width=80, _environ={"TERM": "xterm"})
    with display.Display(console, stages, forecast) as shown:
        shown.update(keys[:14], elsewhere=1, starting=2)
    lines = re.sub(r"\x1b\[[\d;?]*\w", "", console.file.getvalue()).splitlines()
    assert max(map(len, lines)) == 80
    for pattern in (
        r"^0 of 15 .* about 0:06:33 left",
        r"^  \[red]\\x07long.* 25%",
        "2 more",
        "1 running in another",
        "2 workers",
    ):
        assert any(re.search(pattern, line) for line in lines), pattern


def test_a_long_stage_is_not_silent_off_a_terminal(run, monkeypatch, capsys):
    monkeypatch.setattr(display, "QUIET_SECONDS", -1)
    plan(run, a={"steps": 2})
    execute(run, console=Console(stderr=True, force_terminal=False))
    assert "[0/1] a: 50%, about " in capsys.readouterr().err
    assert "50%" not in run.stage(key("a")).log_file.read_text()


def test_off_a_terminal_many_short_stages_print_only_failures_and_the_end(run):
    plan(run, bad={"do": "diverge"}, **{str(index): {} for index in range(40)})
    output = io.StringIO()
    execute(run, console=Console(file=output), costs={"bad": 9})
    failure, _log, end = output.getvalue().splitlines()
    assert failure.startswith("[1/41] bad: failed.")
    assert end.startswith("[41/41] ")


def test_a_notebook_gets_one_output_that_is_redrawn(run, monkeypatch):
    ipython = Mock()
    monkeypatch.setitem(sys.modules, "IPython.display", ipython)
    monkeypatch.setattr(display, "REDRAW_SECONDS", -1)
    plan(run, a={"steps": 2}, b={})
    execute(run, console=Console(force_jupyter=True))
    ipython.display.assert_called_once()
    updates = ipython.display.return_value.update.call_args_list
    pages = [call.args[0]._repr_mimebundle_([], [])["text/html"] for call in updates]
    assert any("50%" in page for page in pages)
    assert "2 of 2 stages" in pages[-1]


def test_times_read_well():
    assert list(map(display.clock_time, (0.4, 245, 86399, 276480))) == [
        "0:00:00",
        "0:04:05",
        "23:59:59",
        "3.2 days",
    ]
