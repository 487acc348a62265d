"""From format 2 of plans and records to format 3, which stores all measurements alike."""

import json
import re
from pathlib import Path
from typing import Any

from robustbench_nas.core import figures
from robustbench_nas.core.keys import identity
from robustbench_nas.core.results import Caveat
from robustbench_nas.core.values import digest
from robustbench_nas.store.arrays import read_arrays


def manifest(stored: dict[str, Any], file: Path) -> None:
    stored["adds_up"] = stored["grid"] == "rbnas evaluate"
    for run in (run for table in stored["tables"] for row in table["rows"] for run in row["runs"]):
        run["measurements"] = {
            name: key for name in ("distances", "corruptions") if (key := run.pop(name, None))
        }
        aimed = (re.fullmatch(r"(.*) \(target \w+\)", column) for column in run["attacks"])
        run["targeted"] = {parts[0]: parts[1] for parts in aimed if parts}


def record(stored: dict[str, Any], file: Path) -> None:
    result = stored["result"]
    warnings = [Caveat(**warning) for warning in result.get("warnings", ())]
    if result["kind"] == "corruptions":
        stored["result"] = figures.of_corruptions(result["accuracy"], result["images"], warnings).model_dump()
    elif result["kind"] == "distances":
        stage = file.parent
        spec = json.loads((stage / "spec.json").read_bytes())
        norm = spec.get("threat", spec)["norm"]  # A command that reuses the stage writes today's spec.
        distances = read_arrays(stage / "per-image.npz")["distance"]
        stored["result"] = figures.of_distances(distances, norm, warnings).model_dump()


def spec_as_stored(spec: Any, stages: Path) -> Any:
    """Distances and corruptions were kinds of stage, with keys of their own."""
    if spec.kind != "measure" or spec.measurement.version != "1":
        return spec
    now, kind = identity(spec), spec.measurement.name
    keyed = {name: now[name] for name in ("format", "data", "threads", "model", "seed")} | {"kind": kind}
    if kind == "distances":
        options = ("version", "see_through", "stand_in", "averaged_passes", "batch_size")
        keyed |= {name: now[name] for name in options if now[name] is not None} | {"norm": spec.threat.norm}
    else:
        keyed |= {"fingerprint": spec.fingerprint, "limit": spec.data.limit, "batch_size": spec.batch_size}
    if kind not in ("distances", "corruptions") or not (stages / (key := f"{kind}-{digest(keyed)}")).exists():
        return spec
    return type(spec)(**{name: getattr(spec, name) for name in now} | {"stored_as": key})
