"""Putting a recipe's keys under those that the user wrote."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.grids.reading import Layer, check_keys, merged
from robustbench_nas.grids.schema import Setup
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.objects import label
from robustbench_nas.plugins.options import PluginRef
from robustbench_nas.plugins.registry import available

_LENGTH = ("epochs", "epoch_images")


def with_recipe(values: Layer, folder: Path, *, keeps_length: bool = True) -> Layer:
    """Returns a block's keys, completed by the recipe that they name."""
    if not (name := values.get("recipe")):
        return values
    keys = recipe_keys(name, folder)
    keys = _for_these(values, keys, label(name))
    if not keeps_length and "train" in keys:
        keys["train"] = {key: value for key, value in keys["train"].items() if key not in _LENGTH}
    if values.get("strategies"):
        keys.pop("models", None)  # The search gives the network.
    if "defenses" not in values and len(defenses := keys.get("defenses", ())) == 1:
        # Two recipes may share a defense, so tables show the recipe's name.
        keys = merged(keys, {"defenses": [label(name)], "aliases": {"defenses": {label(name): defenses[0]}}})
    return merged(keys, values)


def _for_these(values: Layer, keys: Layer, name: str) -> Layer:
    """Returns the recipe's `keys`, less what holds only for its own threat model, images or held-out set."""
    own_norm = str(keys.get("norm", "linf")).lower()
    has_another_norm = str(values.get("norm", own_norm)).lower() != own_norm
    if has_another_norm and "eps" in keys and "eps" not in values:
        raise InputError(
            f"The eps of the recipe {name!r} is for {own_norm}. Give an eps for {values['norm']}."
        )
    if has_another_norm and "test_eps" in keys and "test_eps" not in values:
        keys = {"test_norm": own_norm} | keys
    if values.get("train", {}).get("held_out") == 0 and keys.get("train", {}).get("keep") == "best":
        keys = merged(keys, {"train": {"keep": "last"}})
    if values.get("defaults") == "fixed":
        return keys
    if has_another_norm and isinstance(keys.get("defenses"), list):
        keys = keys | {"defenses": [_without_step(defense) for defense in keys["defenses"]]}
    if values.get("dataset", keys.get("dataset")) != keys.get("dataset", values.get("dataset")):
        flipped = [section for section in ("train", "search") if keys.get(section, {}).get("flip") is True]
        keys = merged(keys, {section: {"flip": "auto"} for section in flipped})
    return keys


def _without_step(defense: Any) -> Any:
    """Removes a built-in defense's step, so that it takes one that follows from eps."""
    if not isinstance(defense, str) or (named := PluginRef.parse(defense)).name not in available("defenses"):
        return defense
    options = [f"{key}={value}" for key, value in named.options.items() if key != "step"]
    return f"{named.name}:{','.join(options)}".rstrip(":")


def recipe_keys(name: Any, folder: Path = Path()) -> Layer:
    recipe = create("recipes", resolve("recipes", name, folder))
    if not isinstance(recipe, Mapping):
        raise InputError(f"The recipe {label(name)!r} must give a dict of grid keys, not {recipe!r:.60}.")
    keys = {key: value for key, value in recipe.items() if key != "source"}
    check_keys(keys, Setup, f"The recipe {label(name)!r}")
    return keys | {key: [keys[key]] for key in ("models", "defenses") if isinstance(keys.get(key), str)}
