import json
import shutil
import subprocess
import sys

import pytest

from robustbench_nas import InputError
from robustbench_nas.core.shipped import shipped
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.registry import KINDS, available, find
from tests.command import TINY_GRID, rbnas


@pytest.mark.parametrize("kind", KINDS)
def test_every_built_in_loads(kind):
    assert available(kind)
    assert all(callable(find(kind, name).load()) for name in available(kind))


def test_options_are_typed_and_defaults_filled_in():
    component = resolve("defenses", "trades: steps=3, step=2/255")
    assert component.options == {"steps": 3, "step": 2 / 255, "beta": 6.0, "mode": "eval"}
    assert create("defenses", component).step == 2 / 255
    assert resolve("defenses", "trades:beta=6") == resolve("defenses", "trades")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("tardes", "Did you mean 'trades'"),
        ("trades:betta=3", "Did you mean 'beta'"),
        ("trades:steps=0", "steps=0"),
        ("trades:steps=many", "steps=many"),
        ("trades:steps=true", "steps=true"),
        ("trades:10", "OPTION=VALUE"),
        ("trades:steps=1,steps=2", "twice"),
    ],
)
def test_a_wrong_name_or_option_is_explained(text, message):
    with pytest.raises(InputError, match=message):
        resolve("defenses", text)


def test_a_name_provided_twice_names_both_providers(install_plugin):
    install_plugin("rival_ops", "op = print", ops={"gabor": "op"})
    with pytest.raises(InputError, match="both rbnas and rival_ops"):
        resolve("ops", "gabor")
    assert resolve("ops", "skip").name == "skip"


def test_a_broken_plugin_breaks_only_what_uses_it(install_plugin):
    install_plugin("broken_ops", "raise OSError('no such library')", ops={"broken": "op"})
    assert "broken  (from broken_ops)" in rbnas("list", "ops").out
    assert resolve("ops", "skip").name == "skip"
    with pytest.raises(InputError, match=r"'broken' from broken_ops.*no such library"):
        resolve("ops", "broken")


@pytest.mark.slow
def test_the_example_plugin_installs_and_is_searched_over(tmp_path, monkeypatch, request):
    source = shutil.copytree(shipped("registry") / "example_plugin", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "--no-index", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", source], check=True, capture_output=True)
    monkeypatch.syspath_prepend(tmp_path / "site")
    available.cache_clear()
    request.addfinalizer(available.cache_clear)
    grid = tmp_path / "grid.toml"
    grid.write_text(TINY_GRID.replace('["skip", "dil3"]', '["skip", "smooth-conv"]'))

    result = rbnas("bench", "--grid", grid, "--out", tmp_path / "run", "--workers", 1)

    assert result.code == 0, result.err
    (search,) = (tmp_path / "run" / "stages").glob("search-*")
    assert "rbnas-example-plugin 1.0" in (search / "spec.json").read_text()
    trials = json.loads((search / "result.json").read_text())["result"]["trials"]
    assert {trial["choice"][0] for trial in trials} == {0, 1}
