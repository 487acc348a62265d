"""Telling the attack `learned` which model file holds its attacker."""

from pathlib import Path

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.evaluation.learned_attack import NO_FILE

LEARNED = "learned"


def with_attacker_from(file: Path, attack: Component) -> Component:
    return attack.model_copy(update={"options": attack.options | {"file": str(file), "defense": None}})


def outside_a_grid(attack: Component, model_file: Path | None) -> Component:
    """Gives a learned attack that names no file that of the model under test. Other attacks are unchanged."""
    if attack.name != LEARNED:
        return attack
    if attack.options["defense"]:
        raise InputError(f"Only a grid can train the attacker of learned:defense=NAME. {NO_FILE}")
    if attack.options["file"]:
        return attack
    if model_file is None:
        raise InputError(NO_FILE)
    return with_attacker_from(model_file, attack)
