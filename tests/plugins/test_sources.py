"""Plugins in users' files: each keeps its own imports, and a result belongs to the code that made it."""

import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import robustbench_nas as rb
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.plugins import components
from tests.command import TINY_GRID, rbnas

X = torch.ones(2, 1, 8, 8)
NET = """
from torch import nn
{top}
class Net(nn.Linear):
    def __init__(self, bias=True):
        super().__init__(64, 10, bias)
        {start}
    def forward(self, x):
        {inside}
        return super().forward(x.flatten(1)) * 0 + VALUE
"""
GRID = 'dataset = "digits"\neps = 0.1\nranking_attack = ""\n'


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, text):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(text)


def net(path, top="VALUE = 1", inside="", start=""):
    write(path, NET.format(top=top, inside=inside, start=start))


def keys(grid, run=None):
    write("grid.toml", GRID + grid)
    return list(make_plan(load_grid("grid.toml"), (), None, run=run).specs)


@pytest.mark.parametrize(
    ("helper", "imports"),
    [
        ("helper.py", {"top": "from helper import VALUE"}),
        ("helper.py", {"top": "from .helper import VALUE"}),
        ("helper.py", {"top": "", "inside": "from helper import VALUE"}),
        (
            "helper.py",
            {"top": "import importlib", "inside": "VALUE = importlib.import_module('helper').VALUE"},
        ),
        ("helper.py", {"top": "import pkgutil; VALUE = pkgutil.resolve_name('helper:VALUE')"}),
        ("parts/deep/helper.py", {"top": "import parts.deep.helper; VALUE = parts.deep.helper.VALUE"}),
        (
            "src/helper.py",
            {
                "top": "import sys; sys.path.append(__file__[:-6] + 'src')",
                "inside": "from helper import VALUE",
            },
        ),
    ],
)
@pytest.mark.slow
def test_equal_files_keep_their_own_helpers_and_notice_edits_to_them(helper, imports):
    for value in (1, 2):
        net(f"repo{value}/net.py", **imports)
        write(f"repo{value}/{helper}", f"VALUE = {value}")
    path = list(sys.path)
    models = [rb.create_model(f"repo{value}/net.py:Net", dataset="digits") for value in (1, 2)]
    assert [model(X).mean().item() for model in models] == [1, 2]
    assert sys.path == path and "helper" not in sys.modules

    grid = 'models = ["repo1/net.py:Net", "repo2/net.py:Net"]'
    before = keys(grid)
    write(f"repo2/{helper}", "VALUE = 3")
    write("repo1/unused.py", "VALUE = 3")
    after = keys(grid)
    assert len(before) == 4 and after[:2] == before[:2] and not {*after[2:]} & {*before}
    assert rb.create_model("repo2/net.py:Net", dataset="digits")(X).mean() == 3


@pytest.mark.parametrize("line", ["from ..layers import VALUE", "from project.layers import VALUE"])
def test_a_factory_in_a_package_imports_its_package_and_takes_options(line):
    write("src/project/__init__.py", "")
    write("src/project/models/__init__.py", "")
    write("src/project/layers.py", "VALUE = 4")
    net("src/project/models/net.py", line)
    model = rb.create_model("src/project/models/net.py:Net:bias=false", dataset="digits")
    assert model(X).mean() == 4 and model.model.bias is None


@pytest.mark.parametrize(
    ("save", "load"),
    [
        (torch.save, "import torch; self.load_state_dict(torch.load('start'))"),
        (save_file, "from safetensors.torch import load_file; self.load_state_dict(load_file('start'))"),
    ],
)
def test_other_starting_weights_give_another_key(save, load):
    net("net.py", start=load)
    found = []
    for seed in (0, 0, 1):
        save(
            {"weight": torch.rand(10, 64, generator=torch.manual_seed(seed)), "bias": torch.ones(10)}, "start"
        )
        found.append(keys('models = ["net.py:Net"]'))
    assert found[0] == found[1] != found[2]


def test_a_moved_repository_keeps_its_keys():
    net("here/net.py", "from helper import VALUE")
    write("here/helper.py", "VALUE = 1")
    shutil.copytree("here", "there")
    assert keys('models = ["here/net.py:Net"]') == keys('models = ["there/net.py:Net"]')


def test_an_installed_plugin_is_tied_to_its_code(install_plugin, tmp_path):
    install_plugin(
        "edited", "def attack():\n    from parts import run\n    return run", attacks={"mine": "attack"}
    )
    write(tmp_path / "site-edited/parts.py", "run = print")
    before = components.resolve("attacks", "mine")
    write(tmp_path / "site-edited/parts.py", "run = input")
    with pytest.raises(rb.InputError, match="Restart Python"):
        components.resolve("attacks", "mine")
    del sys.modules["edited"]
    assert components.resolve("attacks", "mine").uses != before.uses


EVERY_KIND = """
import torch
from torch import nn
import robustbench_nas as rb
from settings import STRENGTH

def op(channels, stride, kernel=1):
    return nn.Conv2d(channels, channels, kernel, stride, kernel // 2)

class First:
    def __init__(self, choices, budget, seed, trials=1):
        self.trials, self.choice = trials, (0,) * len(choices)
    def ask(self): return self.choice
    def tell(self, choice, reward): pass
    def recommend(self): return self.choice

class Halving:
    def __call__(self, model, x, y, threat, generator):
        return nn.functional.cross_entropy(model(x), y)
    def wrap(self, model):
        return nn.Sequential(model, nn.Threshold(-99, 0))

def noise(model, x, y, threat, generator, *, note=""):
    assert note == "A,b"
    return threat.with_eps(STRENGTH * threat.eps).sample(x, generator)

class Data:
    info = rb.DataInfo(name="own", channels=1, height=4, width=4, classes=2, mean=[0.5], std=[0.3])
    def __init__(self, data_dir, count=8): self.count = count
    def load(self, split):
        pixels = torch.linspace(0, 1 if split == "train" else 0.9, self.count * 16)
        return pixels.view(-1, 1, 4, 4), torch.arange(self.count) % 2

def recipe(epochs=1):
    return {"defenses": "own.py:Halving", "train": {"epochs": epochs}}
"""


def test_every_kind_comes_from_a_file_and_an_edit_is_named_as_the_reason_to_run_again():
    write("project/own.py", EVERY_KIND)
    write("project/settings.py", "STRENGTH = 1")
    grid = TINY_GRID.replace('"skip"', '"own.py:op:kernel=3"').replace(
        "abandit:repeats=1", "own.py:First:trials=2"
    )
    grid = grid.replace("digits", "own.py:Data:count=80").replace(
        'defenses = ["fgsm-rs"]', 'recipe = "own.py:recipe"'
    )
    write("project/grid.toml", grid.replace('["fgsm"]', """['own.py:noise:note="A,b"']"""))
    run = ("bench", "--grid", "project/grid.toml", "--out", "run", "--workers", 1)
    assert "5 computed" in (first := rbnas(*run).err), first
    assert "5 reused" in rbnas(*run).err

    (file,) = Path("run").glob("stages/*/model.safetensors")
    components._trusted.clear()
    with pytest.raises(rb.InputError, match="may not run code"):
        rb.load_model(file)
    assert rb.load_model(file, plugins=["project/own.py:op", "project/own.py:Halving"])(X).shape == (2, 2)

    write("project/settings.py", "STRENGTH = 0")
    assert "Running again, because settings.py changed: search" in rbnas(*run, "--dry-run").out
    assert "keeps its contract" in rbnas("check", "project/own.py:op", "--kind", "op").out
