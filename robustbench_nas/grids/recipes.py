"""Putting a recipe's keys under those that the user wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.grids.reading import Layer, check_keys, merged
from robustbench_nas.grids.schema import Setup
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.objects import label


def with_recipe(values: Layer, folder: Path) -> Layer:
    """A block's keys, completed by the recipe that they name."""
    if not (name := values.get("recipe")):
        return values
    keys = recipe_keys(name, folder)
    if values.get("strategies"):
        keys.pop("models", None)  # The search gives the network.
    if "defenses" not in values and len(defenses := keys.get("defenses", ())) == 1:
        # Two recipes may share a defense, so tables show the recipe's name.
        keys = merged(keys, {"defenses": [label(name)], "aliases": {"defenses": {label(name): defenses[0]}}})
    return merged(keys, values)


def recipe_keys(name: Any, folder: Path = Path()) -> Layer:
    recipe = create("recipes", resolve("recipes", name, folder))
    if not isinstance(recipe, Mapping):
        raise InputError(f"The recipe {label(name)!r} must give a dict of grid keys, not {recipe!r:.60}.")
    keys = {key: value for key, value in recipe.items() if key != "source"}
    check_keys(keys, Setup, f"The recipe {label(name)!r}")
    return keys | {key: [keys[key]] for key in ("models", "defenses") if isinstance(keys.get(key), str)}
