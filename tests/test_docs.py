"""The examples in the manual work as written."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import robustbench_nas as rb
from docs import make_reference
from robustbench_nas.cli.main import app
from robustbench_nas.core.genotype import Genotype
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.grids.quoting import quoted_rows
from robustbench_nas.planning.plan import make_plan
from tests.attacks.linear import linear_problem
from tests.command import TINY_GRID, rbnas

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("reports/*.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(("index", "rows"), [(0, 6), (1, 3), (2, 3)])
def test_the_example_grids_plan(tmp_path, index, rows):
    (tmp_path / "grid.toml").write_text(blocks("docs/grids.md", "toml")[index])
    assert len(make_plan(load_grid(str(tmp_path / "grid.toml")), (), None).tables[0].rows) == rows


@pytest.mark.parametrize("name", make_reference.PAGES)
def test_the_reference_is_what_the_code_gives(name):
    """If not, run `python -m docs.make_reference`."""
    assert (make_reference.FOLDER / name).read_text(encoding="utf-8") == make_reference.PAGES[name]()


def test_the_reference_explains_every_warning():
    assert set(re.findall(r"^\| `(.*?)` \|", make_reference.warnings(), re.MULTILINE)) == set(Code)


def test_the_example_genotype_is_valid():
    assert len(Genotype.model_validate_json(blocks("docs/formats.md", "json")[0]).cells[0].nodes) == 2


def test_the_example_plugins_reach_the_leaderboard_together(tmp_path, install_plugin):
    install_plugin(
        "manual_plugins",
        "\n".join(blocks("docs/plugins.md", "python")),
        attacks={"noise": "noise_attack"},
        defenses={"noise": "noise_defense"},
        strategies={"guess": "Guess"},
        spaces={"widths": "Widths"},
        scorers={"steadiness": "steadiness"},
        models={"linear": "linear"},
        datasets={"brightness": "Brightness"},
    )
    (tmp_path / "grid.toml").write_text(TINY_GRID)
    settings = ["dataset=brightness", "attacks=noise", "defenses=noise:weight=1/4", "strategies=guess"]
    flags = [f"--set={setting}" for setting in (*settings, "models=linear", "search.trials=2")]
    result = rbnas(
        "bench", "--grid", tmp_path / "grid.toml", "--out", tmp_path / "run", "--workers", 1, *flags
    )
    assert result.code == 0, result.err
    assert "9 computed" in result.err
    keys = {"search.space": "widths", "search.scorer": "steadiness", "search.trials": 2}
    found = rb.search(dataset="brightness", eps=0.1, strategy="guess", set=keys, progress=False)
    assert rb.create_model(found, dataset="brightness").model[1].out_features in (16, 32, 64)


@pytest.mark.slow
def test_the_python_example_goes_from_objects_to_a_data_frame(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    source, scope = blocks("docs/python.md", "python")[0], {}
    exec(source, scope)
    accuracy = scope["frame"].pivot_table("accuracy", "defense", "attack")
    assert len(source.splitlines()) < 30
    assert accuracy["pgd"]["my_loss"] > accuracy["pgd"]["standard"]
    assert (accuracy["my_attack"] < accuracy["clean"]).all()


def test_the_examples_of_strategies_run():
    exec(blocks("docs/strategies.md", "python")[0], {})
    assert "better" in rbnas(*blocks("docs/strategies.md", "sh")[0].split()[1:]).out


def test_the_example_of_distances_runs():
    model, images, labels = linear_problem(3, count=10)
    scope = {"rb": rb, "model": model, "images": images, "labels": labels}
    exec(blocks("docs/analysis.md", "python")[0], scope)
    assert scope["accuracy"][0.01] > scope["accuracy"][0.04]


def test_the_example_of_evaluate_runs():
    model, images, labels = linear_problem(3, count=10)
    scope = {"model": model, "images": images, "labels": labels}
    exec(blocks("docs/evaluating.md", "python")[0], scope)
    assert list(scope["result"].attack_accuracy) == ["pgd:steps=20", "cascade"]


@pytest.mark.slow
def test_a_plugin_op_goes_from_an_empty_folder_to_the_leaderboard(tmp_path):
    script, site = blocks("docs/plugins.md", "sh")[0], str(tmp_path / "site")
    assert len(script.splitlines()) < 20
    (tmp_path / "empty").mkdir()
    # pip reads its "no-" options from the environment the other way round.
    offline = {"PIP_TARGET": site, "PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PYTHONPATH": site}
    shown = run_script(script, tmp_path / "empty", **offline)
    assert "keeps its contract" in shown
    assert "surrogate" in shown.partition("Leaderboard")[2]
    assert "my-conv" in next(tmp_path.glob("empty/runs/*/stages/*/genotype.json")).read_text()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_uses_flags_that_exist(page):
    commands = typer.main.get_command(app).commands
    for block in blocks(page, "sh"):
        for name, rest in re.findall(r"rbnas ([a-z-]+)(.*)", block.replace("\\\n", " ")):
            flags = {flag for parameter in commands[name].params for flag in parameter.opts}
            assert set(re.findall(r"--[a-z-]+", rest)) <= flags


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.slow
def test_the_readmes_example_evaluates_a_checkpoint(tmp_path, monkeypatch, data_dir):
    monkeypatch.chdir(tmp_path)
    Path("net.py").write_text("from benchmarks.reference_models import small_mnist as build")
    Path("net.pth").symlink_to(data_dir / "checkpoints" / "fast_adversarial_mnist_fgsm.pth")
    command = blocks("README.md", "sh")[2].replace("--limit 1000", "--limit 100")
    result = rbnas(*command.split()[1:], "--data-dir", data_dir)
    assert 70 < float(re.search(r"robust +([\d.]+)%", result.out)[1]) < 90


def run_script(script, folder, **variables):
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return subprocess.check_output(
        ["bash", "-ec", script], cwd=folder, env=os.environ | variables | path, text=True
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", ["evaluate", "defense", "op", "budget"])
def test_a_tutorial_runs_from_an_empty_folder_to_its_report(tmp_path, name):
    page = f"docs/tutorials/{name}.md"
    run_script("\n".join(blocks(page, "sh")), tmp_path)
    (folder,) = tmp_path.glob("runs/*")
    records = rb.load_report(folder).records()
    assert {record["status"] for record in records} == {"done"}
    assert min(record["accuracy"] for record in records if record["kind"] == "clean") > 0.8
    assert (folder / "report/index.html").exists()
    if name == "defense":
        assert (tmp_path / "mine.pt2").exists()
        if not shutil.which("pdflatex"):
            pytest.skip("needs pdflatex")
        run_script("pdflatex -halt-on-error -interaction=batchmode paper.tex", tmp_path)


def test_the_tutorials_method_is_the_example_plugin():
    example = (ROOT / "registry/example_plugin/self_adaptive.py").read_text(encoding="utf-8")
    assert example in blocks("docs/tutorials/defense.md", "sh")[0]


def test_the_example_of_published_rows_is_valid(tmp_path):
    (tmp_path / "theirs.toml").write_text(blocks("docs/reports.md", "toml")[0])
    assert quoted_rows("theirs.toml", "attacks", tmp_path).rows[0].under("PGD-20") == 56.61


@pytest.mark.slow
def test_the_manual_builds_as_a_site(tmp_path):
    run_script(f"mkdocs build --strict --quiet --site-dir {tmp_path}", ROOT)
    assert "rb.evaluate" in (tmp_path / "docs/reference/python.html").read_text(encoding="utf-8")
