import pytest

from robustbench_nas import InputError
from robustbench_nas.grids.grid import load_grid

LAYERED = """\
dataset = "digits"
eps = 0.1
models = "lenet"
train = { epochs = 1, lr = 1, clip = 1, pad = 1, cutout = 1 }
setups.big.train = { lr = 2, clip = 2, pad = 2, cutout = 2 }
tables.main.rows.only = { setup = "big", train = { clip = 3, pad = 3, cutout = 3 } }
profiles.quick = { reduced = "Quick.", train = { pad = 4, cutout = 4 } }
"""


def grid_from(tmp_path, content, *arguments):
    path = tmp_path / "mine.toml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_grid(str(path), *arguments)


def only_block(grid):
    (block,) = grid.tables[0].blocks.values()
    return block


def test_inner_levels_win_then_the_profile_then_set(tmp_path):
    grid = grid_from(tmp_path, LAYERED, "quick", ["train.cutout=5", "eps=8/255", "dataset=mnist"])
    block = only_block(grid)
    assert (block.train.epochs, block.train.lr, block.train.clip, block.train.pad, block.train.cutout) == (
        1,
        2,
        3,
        4,
        5,
    )
    assert (block.eps, block.dataset) == (8 / 255, "mnist")
    assert grid.reduced.startswith("Quick. Changed from the grid: train.cutout=5")


def test_a_grid_can_take_a_built_in_grids_settings_without_its_tables(tmp_path):
    content = 'extends = "paper_tables"\nsetup = "mnist"\neps = 0.2\nprofiles.laptop.train.epochs = 2'
    block = only_block(grid_from(tmp_path, content, "laptop"))
    assert (block.dataset, block.eps, block.train.epochs, block.train.held_out) == ("mnist", 0.2, 2, 500)


def test_a_grids_own_profile_wins_over_the_setups_of_an_inherited_one(tmp_path):
    content = """\
extends = "paper_tables"
setup = "mnist"
defenses = ["pgd"]
profiles.laptop.aliases.defenses.pgd = "pgd:steps=5"
"""
    grid = grid_from(tmp_path, content, "laptop")
    assert only_block(grid).aliases.defenses["pgd"] == "pgd:steps=5"
    assert grid.reduced.endswith("Changed from that profile: aliases.defenses.pgd.")
    assert not grid.warnings


@pytest.mark.parametrize(
    ("profile", "settings", "replaced"),
    [
        ("paper", [], set()),
        ("laptop", [], {"train.held_out"}),
        ("laptop", ["train.held_out=10"], set()),
        ("demo", [], {"train.held_out", "train.epochs", "eps"}),
    ],
)
def test_keys_that_lose_to_an_inherited_profile_are_found(tmp_path, profile, settings, replaced):
    content = """\
extends = "paper_tables"
setup = "mnist"
eps = 0.2
tables.main.rows.slow.train = { epoch_images = 640, epochs = 50, held_out = 10 }
profiles.laptop.train.epochs = 2
"""
    assert grid_from(tmp_path, content, profile, settings).tables[0].replaced == replaced


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        ('extends = "strategy_study"\nseeds = 10\nmodels = "lenet"', "demo replaces your seeds"),
        (LAYERED + 'aliases.defenses.PGD = "pgd:steps=40"', "alias 'PGD'"),
        (LAYERED + 'aliases.attacks.pgd = "pgd:steps=40"', "alias 'pgd' among its attacks"),
        (LAYERED + 'attacks = "pgd (black-box)"\naliases.attacks."pgd (black-box)" = "bim"', "alias 'pgd (b"),
    ],
    ids=["seeds", "case", "kind", "black-box"],
)
def test_what_a_file_says_to_no_effect_gets_a_warning(tmp_path, content, warning):
    (message,) = grid_from(tmp_path, f"{content}\nprofiles.demo = {{}}", "demo").warnings
    assert warning in message


def test_an_alias_that_only_a_learned_attack_names_is_in_use(tmp_path):
    content = LAYERED + 'attacks = "learned:defense=Mine,steps=2"\naliases.defenses.Mine = "l2lda"'
    assert not grid_from(tmp_path, content).warnings


@pytest.mark.parametrize(
    ("rows", "spaces"),
    [
        ('a.strategies = "random"', ["residual"]),
        ('a = { strategies = "random", defaults = "fixed" }\nb.strategies = "abandit"', ["edges", "edges"]),
        (
            'a = { strategies = "abandit", search.space = "nodes" }\nb.strategies = "random"',
            ["nodes", "residual"],
        ),
        ('a.strategies = "random"\nb.strategies = "abandit"', None),
        ('a.strategies = ["abandit", "random"]', None),
        ('a = { strategies = "random", search.nodes = 2 }', None),
        ('a = { strategies = "random", network.channels = 8 }', None),
        ('a = { strategies = "random", search.scorer = "shared-weights" }', None),
    ],
)
def test_a_strategy_names_its_space_or_the_grid_must(tmp_path, rows, spaces):
    content = f'dataset = "digits"\neps = 0.1\n[tables.t.rows]\n{rows}'
    if spaces:
        blocks = grid_from(tmp_path, content).tables[0].blocks.values()
        assert [block.search.space for block in blocks] == spaces
    else:
        with pytest.raises(InputError, match=r'Set search\.space to "edges"'):
            grid_from(tmp_path, content)


def test_set_can_choose_the_profile(tmp_path):
    assert grid_from(tmp_path, LAYERED, None, ["default_profile=quick"]).profile == "quick"


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    assert grid_from(tmp_path, LAYERED.replace("\n", "\r\n").encode("utf-8-sig")) == grid_from(
        tmp_path, LAYERED
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LAYERED + 'atacks = ["fgsm"]', "unknown key 'atacks'. Did you mean 'attacks'"),
        (LAYERED.replace("{ pad = 4", "{ epoch = 4"), "'profiles.quick.train.epoch'. Did you mean 'epochs'"),
        (LAYERED + "[search]\neps = 0.2", r"Move it above \[search\]"),
        (LAYERED.replace('"big"', '"bigg"'), "Did you mean 'big'"),
        (LAYERED.replace("0.1", "8/255"), "line 2.*quotes"),
        (LAYERED.replace("eps = 0.1", ""), "'eps' is required"),
        (LAYERED.replace("epochs = 1", "epochs = 0"), "train.epochs = 0"),
        (LAYERED.replace("epochs = 1", "epochs = true"), "train.epochs = True"),
        (LAYERED + "search = 3", "must be a table"),
        (LAYERED + 'extends = "paper_table"', "Did you mean 'paper_tables'"),
        (LAYERED + "tables.MAIN = {}", "more than case"),
        (LAYERED + 'tables.b.published = "learned-optimizer-epoch"', "only the layout 'time'"),
        (LAYERED + "format = 2", "format 2"),
        (LAYERED.replace("main", '"../up"'), "file name"),
        (LAYERED.replace("main", "leaderboard"), "file name"),
        (LAYERED.encode("utf-16"), "UTF-8"),
        ("#" * 1_000_001, "limit"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_wrong_file_is_named_with_the_key_and_the_hint(tmp_path, content, message):
    with pytest.raises(InputError, match=f"mine.toml.*{message}"):
        grid_from(tmp_path, content)


@pytest.mark.parametrize(
    ("profile", "setting", "message"),
    [
        ("quik", "eps=0.2", "Did you mean 'quick'"),
        (None, "train.epoch=2", "Did you mean 'epochs'"),
        (None, "setups.bag.eps=0.2", "Did you mean 'big'"),
        (None, "aliases.attacks.PDG=pgd", "no row uses the alias"),
        (None, "aliases.attacks.pgd=pgd:steps=1000", "no row uses the alias"),
        (None, "tables.mian.eps=0.2", "Did you mean 'main'"),
        (None, "tables.main.rows.onyl.eps=0.2", "Did you mean 'only'"),
        (None, "train.epochs", "KEY=VALUE"),
    ],
)
def test_a_wrong_profile_or_override_is_refused(tmp_path, profile, setting, message):
    with pytest.raises(InputError, match=message):
        grid_from(tmp_path, LAYERED, profile, [setting])
