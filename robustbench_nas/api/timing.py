"""Timing a plan's networks in a process of their own, which leaves the scheduler's without a GPU context."""

import json
import math
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from subprocess import PIPE
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.execution.children import start_module
from robustbench_nas.planning.cost.yardstick import Yardstick
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.runtime.devices import hardware_name, pick_device, why_unfit
from robustbench_nas.stages.specs import parse_spec


def timed_apart(
    plan: Plan, keys: Sequence[str], devices: Sequence[str], data_dir: Path | None
) -> tuple[dict[str, float], str]:
    """Returns the seconds of each stage on the first sound one of `devices`, and its name."""
    order = {
        "specs": {key: spec.model_dump_json() for key, spec in plan.specs.items()},
        "keys": keys,
        "devices": devices,
        "data_dir": data_dir and str(data_dir),
    }
    with start_module(__name__, stdout=PIPE) as child:
        output, _ = child.communicate(json.dumps(order).encode())
    answer = json.loads(output.splitlines()[-1]) if child.returncode == 0 else {}
    if "error" in answer:
        raise InputError(answer["error"])
    return answer.get("seconds", dict.fromkeys(keys, math.nan)), answer.get("hardware", "")


def _answer(order: dict[str, Any]) -> dict[str, Any]:
    specs = {key: parse_spec(spec) for key, spec in order["specs"].items()}
    for name in order["devices"]:
        try:
            device = pick_device(name)
        except InputError:
            continue
        if not why_unfit(device):
            yardstick = Yardstick(device, order["data_dir"] and Path(order["data_dir"]), brief=True)
            return {"seconds": yardstick.estimate(specs, order["keys"]), "hardware": hardware_name(device)}
    return {}


if __name__ == "__main__":
    try:
        found = _answer(json.load(sys.stdin))
    except InputError as error:
        found = {"error": str(error)}
    print(f"\n{json.dumps(found)}", flush=True)  # Users' code may have printed before it.
    os._exit(0)
