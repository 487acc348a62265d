import json
from collections import Counter

from robustbench_nas.store.stage_folder import StageFolder
from tests.reporting.runs import paper_like, span


def test_each_table_is_written_in_four_formats(run):
    run.table(run.row("net", {"A": span(50)}))
    files = run.files()
    expected = {
        f"{stem}.{suffix}" for stem in ("main", "leaderboard") for suffix in ("md", "tex", "csv", "json")
    }
    assert set(files) == {*expected, "results.json", "index.html"}
    assert {json.loads(text)["format"] for name, text in files.items() if name.endswith(".json")} == {1}


def test_files_of_a_dropped_table_go_and_the_users_own_stay(run):
    run.table(run.row("net", {"A": span(50)}), name="kept")
    run.table(run.row("net", {"A": span(50)}), name="dropped")
    before = set(run.files())
    mine = {"notes.md", "paper.tex", "dropped.pdf"}
    for name in mine:
        (run.folder.root / "report" / name).write_text("mine")
    run.tables.pop()
    assert set(run.files()) == {name for name in before if not name.startswith("dropped")} | mine


def test_a_damaged_earlier_report_is_rewritten(run):
    run.table(run.row("net", {"A": span(50)}))
    before = run.files()
    (run.folder.root / "report" / "results.json").write_text('{"tab')
    assert run.files() == before


def test_a_run_in_which_nothing_has_finished_is_reported(run):
    run.table(run.row("net", {"model": None, "clean": None, "A": None}))
    run.table(name="empty", layout="cross")
    assert "not run" in run.files()["main.md"]
    assert "nothing has run" in run.screen()


def test_each_record_is_read_once(tmp_path, monkeypatch):
    run = paper_like(tmp_path, seeds=2)
    reads, record = Counter(), StageFolder.record
    monkeypatch.setattr(StageFolder, "record", lambda self: reads.update([self.path.name]) or record(self))
    run.report()
    assert reads == Counter(run.stages.keys())
