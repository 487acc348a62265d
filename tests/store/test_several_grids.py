import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from robustbench_nas.store.run_folder import RunFolder
from tests.command import rbnas
from tests.store.stages import plan, snapshot


def test_grids_planned_at_once_keep_their_own_manifests_and_report_folders(tmp_path):
    names = ["a", "A", "../a", "网", "a b", "a-b", "lock", "lone"]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(RunFolder(tmp_path).write_manifest, map(plan, names)))
    assert [RunFolder(tmp_path, name).manifest().grid for name in names] == names
    folders = {RunFolder(tmp_path, name).report_folder for name in names}
    assert len({str(folder).lower() for folder in folders}) == len(names)
    assert {folder.parent for folder in folders - {tmp_path / "report"}} == {tmp_path / "reports"}
    assert tmp_path / "report" in folders


def test_a_second_grid_leaves_the_report_of_a_released_folder_alone(tmp_path):
    (tmp_path / "run.json").write_text(plan("old", tables=["first"]).model_dump_json())
    rbnas("report", tmp_path)
    before = snapshot(tmp_path / "report")
    RunFolder(tmp_path).write_manifest(plan("new"))
    assert "choose another with --grid" in rbnas("report", tmp_path).err
    assert (tmp_path / "reports/new/main.md").exists()
    assert snapshot(tmp_path / "report") == before
    assert json.loads(rbnas("leaderboard", tmp_path, "--grid=old", "--json").out)["run"]["grid"] == "old"
    assert json.loads(rbnas("status", tmp_path, "--json").out)["grid"] == "new"
    assert "It has: 'old', 'new'" in rbnas("export", tmp_path, "--grid=other").err


@pytest.mark.parametrize("grids", [[], ["mine"]])
def test_lone_stages_add_up_and_displace_no_grid(tmp_path, grids):
    run = RunFolder(tmp_path)
    for each in (*map(plan, grids), plan("rbnas train", "x", tables=()), plan("rbnas train", "y", tables=())):
        run.write_manifest(each)
    assert run.manifest().grid == (grids or ["rbnas train"])[0]
    assert run.report_folder == tmp_path / "report"
    assert {stage.label for stage in RunFolder(tmp_path, "rbnas train").manifest().stages} == {"x", "y"}


def test_reading_commands_write_nothing_in_the_run_folder(tmp_path, request):
    run = shutil.copytree(request.config.rootpath / "tests/formats/v1/run", tmp_path / "run")
    before = snapshot(run)
    for command in (["status"], ["leaderboard"], ["report", "--out", tmp_path / "out"]):
        assert rbnas(*command, run).code == 0
    assert (tmp_path / "out/index.html").exists()
    assert snapshot(run) == before
