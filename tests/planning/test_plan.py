from collections import Counter

import pytest
import torch

import robustbench_nas as rb
from robustbench_nas import InputError
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.stages.specs import parse_spec
from tests.command import TINY_GRID


@pytest.fixture
def plan_with(tmp_path):
    path = tmp_path / "tiny.toml"
    path.write_text(TINY_GRID)
    return lambda *settings: make_plan(load_grid(str(path), None, settings), (), None)


def kinds(keys):
    return Counter(key.split("-")[0] for key in keys)


def test_a_search_is_shared_by_every_final_defense(plan_with):
    plan = plan_with('defenses=["standard", "pgd", "trades"]', "seeds=2")
    assert kinds(plan.specs) == {"search": 2, "train": 6, "evaluate": 18}


@pytest.mark.parametrize(
    ("setting", "new_stages"),
    [
        ('attacks=["fgsm", "bim"]', {"evaluate": 1}),
        ("ranking_attack=pgd:steps=40", {"evaluate": 1}),
        ("test_images=41", {"evaluate": 3}),
        ('attacks=["fgsm (black-box)"]', {"train": 1, "evaluate": 1}),
        ("train.precision=bf16", {"train": 1, "evaluate": 3}),
        ("train.average=0.9", {"train": 1, "evaluate": 3}),
        ("train.awp=0.01", {"train": 1, "evaluate": 3}),
        ("test_eps=0.2", {"evaluate": 3}),
        ("network.channels=8", {"train": 1, "evaluate": 3}),
        ("search.defense=pgd", {"search": 1, "train": 1, "evaluate": 3}),
        ("eps=0.11", {"search": 1, "train": 1, "evaluate": 3}),
        ("threads=2", {"search": 1, "train": 1, "evaluate": 3}),
        ('defenses=["standard", "fgsm-rs:step_ratio=1.25"]', {"train": 1, "evaluate": 3}),
        ("label=Renamed", {}),
    ],
)
def test_a_change_gives_new_keys_to_exactly_the_work_it_affects(plan_with, setting, new_stages):
    assert kinds(plan_with(setting).specs.keys() - plan_with().specs.keys()) == new_stages


def test_a_row_says_at_which_eps_it_was_trained_if_it_is_attacked_at_another(plan_with):
    rows = plan_with("test_eps=0.2", 'defenses=["standard", "pgd"]').tables[0].rows
    assert [(row.defense, row.threat.eps) for row in rows] == [
        ("standard", 0.2),
        ("pgd (trained at 0.1)", 0.2),
    ]


def test_a_stored_spec_keeps_its_key(plan_with):
    for key, spec in plan_with("models=lenet").specs.items():
        assert parse_spec(spec.model_dump_json()).key == key


def test_a_copy_differs_from_its_target_by_seed_alone(plan_with):
    plan = plan_with('attacks=["fgsm (black-box)"]')
    attack = plan.specs[plan.tables[0].rows[0].runs[0].attacks["fgsm (black-box)"]]
    target, copy = (plan.specs[key].model_dump() for key in attack.parents)
    assert [name for name in target if target[name] != copy[name]] == ["seed"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["attacks=pdg"], "attacks.*Did you mean 'pgd'"),
        (["search.ops=['gabbor']"], "Did you mean 'gabor'"),
        (["models=lennet"], "Did you mean 'lenet'"),
        (["eps=8"], "8/255"),
        (["strategies=[]", "models=lenet", "weights=~no-such-user/w.pt"], "cannot be a path"),
        (["strategies=[]", f"models={'n' * 300}", "pretrained=true"], "cannot be a path"),
        (["train.held_out=1000"], "at most half"),
        (["strategies=[]"], "nothing to run"),
        (["seeds=10000", "defenses=['pgd', 'trades', 'standard']"], "limit is 100,000"),
    ],
)
def test_a_plan_that_cannot_work_is_refused(plan_with, settings, message):
    with pytest.raises(InputError, match=f"tiny.*{message}"):
        plan_with(*settings)


def test_the_demo_has_every_table_strategy_and_defense():
    plan = make_plan(load_grid("paper_tables", "demo"), (), None)
    assert [table.name for table in plan.tables] == ["table1", "table2", "table3", "table4"]
    assert len({(row.strategy, row.defense) for row in plan.tables[3].rows}) == 4 * 6
    assert {table.columns[-1] for table in plan.tables} == {"cascade"}
    assert {row.dataset for table in plan.tables for row in table.rows} == {"digits"}


def test_two_checkpoints_of_one_architecture_get_different_names(tmp_path):
    rows = ""
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        model = rb.create_model("lenet:width=0.1", dataset="digits", seed=len(name))
        torch.save(model.state_dict(), tmp_path / name / "best.pt")
        rows += f'rows.{name}.weights = "{name}/best.pt"\n'
    grid = tmp_path / "grid.toml"
    grid.write_text(f'dataset = "digits"\neps = 0.1\nmodels = ["lenet:width=0.1"]\n[tables.t]\n{rows}')
    names = [row.network for row in make_plan(load_grid(str(grid)), (), None).tables[0].rows]
    assert names == ["lenet:width=0.1 (first/best.pt)", "lenet:width=0.1 (second/best.pt)"]
