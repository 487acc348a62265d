import json

import pytest

from robustbench_nas.core.records import Failure
from robustbench_nas.reporting.report import load_report
from robustbench_nas.store.claims import claim
from robustbench_nas.store.cleaning import remove_stages, unused_stages
from robustbench_nas.store.merging import merge_runs
from robustbench_nas.store.run_folder import RunFolder
from tests.command import TINY_GRID, rbnas
from tests.reporting.runs import FakeRun, span
from tests.store.stages import key, plan, snapshot, store


def machine(root, seeds, table="main", epochs=1):
    """A run of one row. `seeds` gives each seed's result under the attack."""
    run = FakeRun(root)
    row = run.row("net", *({"A": result} for result in seeds.values()), seeds=list(seeds))
    run.table(row, name=table)
    run.save()
    for each in row.runs:
        specs = {each.model: {"epochs": epochs}}
        specs |= {evaluation: {"model": each.model} for evaluation in (each.clean, each.attacks["A"])}
        for stage, spec in specs.items():
            run.folder.stage(stage).spec_file.write_text(json.dumps(spec | {"seed": each.seed}))
    return root


def test_seeds_and_tables_of_several_machines_give_one_report(tmp_path):
    sources = [
        machine(tmp_path / "a", {7: span(70), 9: Failure(cause="diverged", message="NaN")}),
        machine(tmp_path / "b", {3: span(30)}),
        machine(tmp_path / "c", {3: span(30)}, table="other"),
    ]
    before = list(map(snapshot, sources))
    for copied in (8, 0):
        merged = merge_runs(sources, tmp_path / "all")
        report = load_report(RunFolder(tmp_path / "all"))
        (row,) = report.leaderboard[0].rows
        assert (merged.copied, [table.name for table in report.tables]) == (copied, ["main", "other"])
        assert (row.worst_case.by_seed, row.worst_case.status) == ({3: 0.3, 7: 0.7}, "diverged")
    assert list(map(snapshot, sources)) == before


def test_seeds_with_other_settings_are_not_averaged(tmp_path):
    sources = [machine(tmp_path / "a", {0: span(9)}), machine(tmp_path / "b", {1: span(9)}, epochs=50)]
    result = rbnas("merge", *sources, "--out", tmp_path / "all")
    assert (result.code, "model.epochs = 1 and 50" in result.err) == (2, True)
    assert not (tmp_path / "all").exists()


@pytest.mark.parametrize("order", [1, -1])
def test_a_stage_never_comes_with_another_machines_parent(tmp_path, order):
    less, more = RunFolder(tmp_path / "less"), RunFolder(tmp_path / "more")
    for run, attacks in ((less, ["x"]), (more, ["y", "z"])):
        run.write_manifest(plan("mine"))
        store(run, "search", f"genotype of {run.root.name}".encode())
        store(run, "model", f"weights of {run.root.name}".encode(), parents=["search"])
        for attack in attacks:
            store(run, attack, parents=["model"])
    out = RunFolder(tmp_path / "all")
    merged = merge_runs([less.root, more.root][::order], out.root)
    assert (merged.copied, merged.left_out) == (4, [key("x")])
    assert out.stage(key("model")).model_file.read_bytes() == b"weights of more"
    assert [bool(out.stage(key(name)).record()) for name in "xyz"] == [False, True, True]
    # A folder that is added to keeps its own versions.
    assert set(merge_runs([more.root], less.root).left_out) == {key("y"), key("z")}
    assert less.stage(key("model")).model_file.read_bytes() == b"weights of less"


def test_a_damaged_model_is_taken_from_the_folder_that_has_it_whole(tmp_path):
    runs = [RunFolder(tmp_path / name) for name in "ab"]
    for run in runs:
        run.write_manifest(plan("mine", "model"))
        store(run, "model", b"whole")
    runs[0].stage(key("model")).model_file.write_bytes(b"holes")
    merge_runs([run.root for run in runs], tmp_path / "all")
    assert RunFolder(tmp_path / "all").stage(key("model")).model_file.read_bytes() == b"whole"


@pytest.fixture
def cluttered(tmp_path):
    run = RunFolder(tmp_path / "run")
    for name in ("old", "new", "other", "lone", "running", "borrowed"):
        store(run, name, b"x" * 2000)
    plans = [plan("mine", "old"), plan("rbnas train", "lone", tables=()), plan("theirs", "other")]
    for each in (*plans, plan("mine", "new")):
        run.write_manifest(each)
    weights = run.stage(key("borrowed")).model_file
    run.stage(key("new")).spec_file.write_text(json.dumps({"weights": str(weights)}))
    return run


def test_clean_lists_first_and_removes_only_what_nothing_uses(cluttered):
    before = set(cluttered.stored_keys())
    with claim(cluttered.stage(key("running"))):
        assert f"kB  {key('old')}" in rbnas("clean", cluttered.root).out
        assert set(cluttered.stored_keys()) == before
        assert "Removed 1 stage," in rbnas("clean", cluttered.root, "--yes").out
    assert before - set(cluttered.stored_keys()) == {key("old")}


def test_clean_spares_a_stage_that_was_planned_after_it_was_listed(cluttered):
    listed = unused_stages(cluttered)
    cluttered.write_manifest(plan("third", "old"))
    assert [stage.key for stage in remove_stages(cluttered, listed)] == [key("running")]


def test_clean_removes_nothing_while_a_plan_cannot_be_read(cluttered):
    (cluttered.root / "plans/theirs.json").write_text("{")
    before = cluttered.stored_keys()
    assert "theirs.json is damaged" in rbnas("clean", cluttered.root, "--yes").err
    assert cluttered.stored_keys() == before


@pytest.mark.slow
def test_real_seeds_merged_are_the_run_that_one_machine_makes(tmp_path):
    def bench(out, seeds, *flags):
        grid = tmp_path / "grid.toml"
        grid.write_text(f"seeds = {seeds}\n{TINY_GRID}")
        return rbnas("bench", "--grid", grid, "--out", tmp_path / out, "--workers", 1, *flags)

    for out, seeds in (("a", [3]), ("b", [7]), ("whole", [3, 7])):
        assert bench(out, seeds).code == 0
    assert rbnas("merge", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "all").code == 0
    merged, whole = (load_report(RunFolder(tmp_path / out)).records() for out in ("all", "whole"))
    assert merged == whole
    assert "0 computed" in bench("all", [3, 7]).err
    bench("longer", [5], "--set", "train.epochs=2")
    assert "epochs = 1 and 2" in rbnas("merge", tmp_path / "longer", "--out", tmp_path / "all").err


def test_cleaning_keeps_the_last_plan_of_every_profile(tmp_path):
    run = RunFolder(tmp_path)
    for profile, stage in (
        (None, "plain"),
        ("paper", "old"),
        ("demo", "small"),
        ("paper", "new"),
        ("x", "last"),
    ):
        store(run, stage)
        run.write_manifest(plan("grid", stage).model_copy(update={"profile": profile}))
    assert [stage.key for stage in unused_stages(run)] == [key("old")]
    assert [one.profile for one in run.plans()] == ["x"]
