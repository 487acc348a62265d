"""Searches and trainings of version 1, which drew other random numbers and had some other names."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel

from robustbench_nas.core.component import Component

_TRAINS = ("search", "trial", "train")
_GONE = ("stored_as", "frozen", "changed_reads")
_ONE_CYCLE_PEAK = 0.3


def spec(stored: Any) -> Any:
    """A stored spec, and the specs inside it, with today's fields."""
    if isinstance(stored, list):
        return list(map(spec, stored))
    if not isinstance(stored, dict) or {"options", "parts"} & stored.keys():  # These may have any names.
        return stored
    stored = {key: spec(value) for key, value in stored.items() if key not in _GONE}
    if "intake" in stored:
        stored["fine_tuning"] = stored.pop("intake")
    if stored.get("kind") in _TRAINS and "threads" in stored:
        stored.setdefault("version", 1)
    if isinstance(settings := stored.get("settings"), dict):
        stored["settings"] = _schedule(settings)
        if weight := stored["settings"].pop("robust_weight", 0):
            stored["scorer"] = {"name": "shared-weights", "options": {"objective": weight}}
    return stored


def grid(keys: Any) -> Any:
    """Gives a grid file's keys today's spellings, in every table, row, setup and profile."""
    if not isinstance(keys, dict):
        return keys
    keys = _schedule({key: grid(value) for key, value in keys.items()})
    if isinstance(keys.get("robust_weight"), int | float) and "objective" not in str(keys.get("scorer")):
        weight = keys.pop("robust_weight")
        keys["scorer"] = f"shared-weights:objective={weight}" if weight else "shared-weights"
    return keys


def _schedule(settings: dict[str, Any]) -> dict[str, Any]:
    if settings.get("schedule") != "one-cycle":
        return dict(settings)
    return settings | {"schedule": "linear", "warmup": settings.get("warmup") or _ONE_CYCLE_PEAK}


def checkpoint_state(state: dict[str, Any]) -> dict[str, Any]:
    """From format 2 of checkpoints to format 3."""
    if "trainer" not in state:
        return state
    defense = dict(state["trainer"]["defense"])
    adams = [defense.pop("_extra_state")] if "param_groups" in defense.get("_extra_state", ()) else []
    defense = {"modules": defense, "optimizers": adams, "tensors": []}
    state = state | {"trainer": state["trainer"] | {"defense": defense}}
    if "trials" in state:
        return {"done": len(state["trials"])} | state
    parts, ran_out = state.get("parts", (1, False))
    state = {"at_chance": [], "recovery": None} | state | {"parts": parts, "ran out of memory": ran_out}
    if average := dict(state.get("average") or {}):
        steps = int(average.pop("n_averaged"))
        state["average"] = {
            "steps": steps,
            "averages": {name.removeprefix("module."): one for name, one in average.items()},
        }
    if recovery := state["recovery"]:
        epoch, good, accuracy = recovery["good"]
        state["recovery"] = recovery | {"good": (epoch, checkpoint_state(good), accuracy)}
    return state


def spec_as_stored(spec: Any, stages: Path) -> Any:
    """The spec of version 1, if the folder has its result or its checkpoint. Those are as good as new ones.

    That does not hold for the user's own code, which version 1 could train wrongly.
    """
    if spec.kind not in (*_TRAINS, "scores", "candidate", "chosen"):
        return spec
    plugins: list[Component] = []
    earlier = _in_version_1(spec, plugins)
    saved = (stages / earlier.key / name for name in ("result.json", "checkpoint.pt", "trials.json"))
    return earlier if any(map(Path.exists, saved)) and not any(one.is_users for one in plugins) else spec


def _in_version_1(value: Any, plugins: list[Component]) -> Any:
    """The plugins that it meets are added to `plugins`, but for the dataset."""
    if isinstance(value, tuple):
        return tuple(_in_version_1(item, plugins) for item in value)
    if isinstance(value, Component):
        plugins.append(value)
        # A candidate that the earlier cascade ranked is not worth training again.
        return value.model_copy(update={"version": "2"}) if value.name == "cascade" else value
    if isinstance(value, BaseModel):
        fields = {
            name: _in_version_1(getattr(value, name), [] if name == "data" else plugins)
            for name in type(value).model_fields
        }
        fields |= {"version": 1} if fields.get("kind") in _TRAINS else {}
        return type(value).model_construct(None, **fields)  # A copy would keep a spec's cached key.
    return value
