"""From format 2 of plans and records to format 3, which stores all measurements alike."""

import json
import re
from pathlib import Path
from typing import Any

from robustbench_nas.core import figures
from robustbench_nas.core.results import ResultWarning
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
    warnings = [ResultWarning(**warning) for warning in result.get("warnings", ())]
    if result["kind"] == "corruptions":
        stored["result"] = figures.of_corruptions(result["accuracy"], result["images"], warnings).model_dump()
    elif result["kind"] == "distances":
        stage = file.parent
        spec = json.loads((stage / "spec.json").read_bytes())
        norm = spec.get("threat", spec)["norm"]  # A command that reuses the stage writes today's spec.
        distances = read_arrays(stage / "per-image.npz")["distance"]
        stored["result"] = figures.of_distances(distances, norm, warnings).model_dump()
