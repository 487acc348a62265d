"""The examples in the manual work as written."""

import re
from pathlib import Path

import pytest

from robustbench_nas.core.genotype import Genotype
from robustbench_nas.runner.grid import load_grid
from robustbench_nas.runner.grid_schema import Block
from robustbench_nas.runner.plan import make_plan
from tests.command import TINY_GRID, rbnas

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize(("index", "rows"), [(0, 6), (1, 3)])
def test_the_example_grids_plan(tmp_path, index, rows):
    (tmp_path / "grid.toml").write_text(blocks("docs/grids.md", "toml")[index])
    assert len(make_plan(load_grid(str(tmp_path / "grid.toml")), (), None).tables[0].rows) == rows


def test_every_grid_key_is_documented():
    page = (ROOT / "docs/grids.md").read_text(encoding="utf-8")
    sections = [Block.model_fields[name].annotation for name in ("search", "train", "network")]
    keys = {key for model in (Block, *sections) for key in model.model_fields}
    assert [key for key in keys if not re.search(rf"[`\[]{key}\b", page)] == []


def test_the_example_genotype_is_valid():
    assert len(Genotype.model_validate_json(blocks("docs/formats.md", "json")[0]).cells[0].nodes) == 2


def test_the_example_plugins_reach_the_leaderboard_together(tmp_path, install_plugin):
    install_plugin(
        "manual_plugins",
        "\n".join(blocks("docs/plugins.md", "python")),
        attacks={"noise": "noise_attack"},
        defenses={"noise": "noise_defense"},
        strategies={"guess": "Guess"},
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


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
