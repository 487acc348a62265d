import pytest

from robustbench_nas import InputError
from robustbench_nas.grids.grid import load_grid
from tests.command import rbnas


@pytest.fixture
def load(tmp_path):
    def load(keys, *settings, **more):
        (tmp_path / "grid.toml").write_text(f'dataset = "digits"\neps = 0.1\n{keys}')
        return load_grid(str(tmp_path / "grid.toml"), settings=settings, **more)

    return load


@pytest.mark.parametrize(
    ("keys", "settings", "named"),
    [
        ('models = ["abanditnas-6"]\nnetwork.channels = 8', [], "network.channels"),
        ('models = ["abanditnas-6"]', ["network.channels=8"], "network.channels"),
        ('models = ["lenet"]\nweights = "w.pt"\ndefenses = ["trades"]', [], "defenses"),
        ('models = ["lenet"]\nweights = "w.pt"\ntrain.epochs = 3', [], "train.epochs"),
        ('models = ["lenet"]', ["search.trials=3"], "search.trials"),
        ('models = ["lenet"]', ["transfer_from=vgg16"], "transfer_from"),
        ('models = ["lenet"]', ["train.lr=0.1", "train.lr=0.2"], "train.lr"),
        (
            '[tables.t.rows]\na.strategies = ["abandit"]\nb = { models = ["lenet"], network.cells = 2 }',
            [],
            "network.cells",
        ),
    ],
)
def test_a_key_without_effect_is_refused(load, keys, settings, named):
    with pytest.raises(InputError, match=f"{named} .*no effect"):
        load(keys, *settings)


def test_a_key_that_some_row_uses_passes(load):
    rows = 'a.strategies = ["abandit"]\nb = { models = ["lenet"], weights = "w.pt" }'
    assert load(f'network.channels = 8\ndefenses = ["trades"]\n[tables.t.rows]\n{rows}').warnings == ()


def test_a_key_whose_rows_were_set_aside_only_warns(load):
    (warning,) = load(
        'strategies = ["abandit"]\nnetwork.channels = 8', "strategies=[]", "models=lenet"
    ).warnings
    assert warning.startswith("network.channels would have no effect")


@pytest.mark.parametrize("flag", ["--dataset", "--mean"])
def test_a_repeated_flag_is_refused(flag):
    done = rbnas("evaluate", "lenet", "--dataset=digits", "--eps=0.1", "--mean=0.1", f"{flag}=0.2")
    assert done.code == 2 and f"{flag} is given 2 times" in done.err


def test_seeds_are_a_count_or_a_list(load):
    rows = "tables.t.rows = { a = { seeds = [7, 3] }, b = { label = 'b' } }"
    (table,) = load(f'models = ["lenet"]\nseeds = 2\n{rows}').tables
    assert [block.seeds for block in table.blocks.values()] == [(7, 3), (0, 1)]
    for seeds in ("0", "[]", "[1, 1]", "[-1]", "[0.5]", "true", "10_001"):
        with pytest.raises(InputError, match="seeds"):
            load(f'models = ["lenet"]\nseeds = {seeds}')
