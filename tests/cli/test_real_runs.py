"""The built-in grids, run for real."""

import json
import subprocess
import sys

import pytest

from robustbench_nas.core.shipped import built_in_grids
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.store.run_folder import RunFolder
from tests.command import rbnas

OTHER_GRIDS = [grid for grid in built_in_grids() if grid != "paper_tables"]


@pytest.mark.slow
def test_the_demo_learns_and_a_second_run_computes_nothing(tmp_path):
    command = [sys.executable, "-m", "robustbench_nas", "bench", "--grid=paper_tables", "--profile=demo"]
    first, second = (
        subprocess.run([*command, "--out", tmp_path], capture_output=True, text=True, check=True)
        for _ in range(2)
    )
    assert "\n0 computed" in second.stderr
    assert first.stdout == second.stdout

    run = RunFolder(tmp_path)
    clean, under_pgd = [], {}
    for row in run.manifest().tables[3].rows:
        clean.append(run.stage(row.runs[0].clean).record().result.accuracy)
        under_pgd[row.network, row.defense] = (
            run.stage(row.runs[0].attacks["PGD-40"]).record().result.accuracy
        )
    assert max(clean) >= 0.9
    for (network, defense), accuracy in under_pgd.items():
        assert defense == "standard" or accuracy > under_pgd[network, "standard"], (network, defense)
    for table in ("table1", "table2", "table3", "table4"):
        for suffix in ("md", "tex", "csv", "json"):
            assert "digits" in (tmp_path / "report" / f"{table}.{suffix}").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["paper", "laptop"])
def test_the_real_profiles_plan(profile, data_dir):
    plan = make_plan(load_grid("paper_tables", profile), (), data_dir)
    assert [{row.dataset for row in table.rows} for table in plan.tables] == [
        {"mnist"},
        {"mnist", "cifar10"},
        {"cifar10"},
        {"mnist"},
    ]
    assert (
        sum(spec.kind == "search" for spec in plan.specs.values())
        == 4 * (3 if profile == "laptop" else 1) + 3
    )


@pytest.mark.slow
@pytest.mark.figures
@pytest.mark.parametrize("grid", OTHER_GRIDS)
def test_every_other_grid_runs_as_a_shortened_demo(grid, tmp_path):
    # With fewer, a deep network stays constant, and each attack spends seconds looking for hidden logits.
    images = 480 if grid == "abandit_figures" else 96
    short = [f"--set=train.epoch_images={images}", "--set=test_images=10", "--workers=1"]
    result = rbnas("bench", "--grid", grid, "--profile", "demo", "--out", tmp_path, *short)
    assert result.code == 0, result.err
    assert "not run" not in result.out
    assert list(tmp_path.glob("report/figures/*.svg"))


@pytest.mark.slow
@pytest.mark.parametrize("profile", ["paper", "laptop"])
@pytest.mark.parametrize("grid", OTHER_GRIDS)
def test_every_other_grid_plans_on_real_data(grid, profile, data_dir):
    sample = ["dataset=restricted-imagenet:folder=imagenet-sample,test_share=0.4"] * ("imagenet" in grid)
    plan = make_plan(load_grid(grid, profile, sample), (), data_dir)
    assert {table.columns[-1] for table in plan.tables} == {"cascade"}


@pytest.mark.slow
def test_a_few_steps_of_each_kind_of_paper_stage_run_on_cifar10(tmp_path, data_dir):
    few = [f"{part}.{key}=2" for part in ("search", "train") for key in ("epoch_images", "held_out")]
    few += ["search.trials=2", "train.epochs=1", "train.check_steps=1", "test_images=8"]
    few += ["ranking_attack=cascade:effort=0.02", "models=[]", "strategies=ABanditNAS"]
    flags = ["--profile=paper", "--only=table3", "--out", tmp_path, "--data-dir", data_dir, "--workers", 1]
    result = rbnas("bench", "--grid", "paper_tables", *flags, *(f"--set={setting}" for setting in few))
    assert result.code == 0, result.err
    assert "7 computed" in result.err
    (search,) = tmp_path.glob("stages/search-*/genotype.json")
    assert len(json.loads(search.read_text())["cells"]) == 6


@pytest.mark.slow
def test_a_few_steps_of_the_papers_black_box_rows_run_on_cifar10(tmp_path, data_dir):
    few = ["train.epoch_images=2", "train.held_out=2", "train.epochs=1", "train.check_steps=1"]
    few += ["test_images=2", "ranking_attack=fgsm", "attacks=PGD (black-box)", "setup=cifar10"]
    few += ["models=ABanditNAS-6", "strategies=[]", "transfer_from=ResNet-18"]
    flags = ["--profile=paper", "--only=table2", "--out", tmp_path, "--data-dir", data_dir, "--workers", 1]
    result = rbnas("bench", "--grid", "paper_tables", *flags, *(f"--set={setting}" for setting in few))
    assert "5 computed, 0 reused, 0 failed" in result.err


def test_missing_data_with_no_network_is_bad_input_before_any_work(tmp_path, monkeypatch):
    def offline(*_, **__):
        raise OSError("Network is unreachable")

    monkeypatch.setattr("socket.getaddrinfo", offline)
    flags = ["--profile=laptop", "--out", tmp_path / "run", "--data-dir", tmp_path / "data"]
    result = rbnas("bench", "--grid", "paper_tables", *flags)
    assert result.code == 2
    assert "t10k-images-idx3-ubyte.gz" in result.err
    assert not (tmp_path / "run").exists()
