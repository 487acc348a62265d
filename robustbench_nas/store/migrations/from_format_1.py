"""From format 1 of records and checkpoints to format 2. The stored files stay as they are."""

import json
import re
from pathlib import Path
from typing import Any

from robustbench_nas.core.warning_codes import Code

_POOLING_FAULT = Code.POOLING_FAULT(
    "A stored stage ran on CUDA with a torch before 2.14 and no self-check. There a padded average pool, as "
    "in the op avg3, can get wrong gradients (pytorch/pytorch#188344), which weakens attacks and harms "
    "training. If your networks have one, run again with a new --out."
)


def record(stored: dict[str, Any], file: Path) -> None:
    """The code that wrote format 1 did not avoid CUDA's wrong pooling gradient."""
    environment = stored["environment"]
    torch_version = tuple(map(int, re.findall(r"\d+", environment["versions"].get("torch", ""))[:2]))
    if environment["device"] == "cuda" and torch_version < (2, 14):
        stored["result"].setdefault("warnings", []).append(_POOLING_FAULT.model_dump())


def checkpoint_state(state: dict[str, Any], spec_file: Path) -> dict[str, Any]:
    """A training saved no warnings, and only the weights that its setting `keep` named."""
    if "kept" not in state:
        return state
    spec = json.loads(spec_file.read_bytes())
    deciding = "clean" if spec["defense"]["name"] == "standard" else "robust"
    merits = [(epoch[deciding], epoch["clean"]) for epoch in state["epochs"]]
    is_best = spec["settings"]["keep"] == "best" or merits[-1] == max(merits)
    return state | {"best": state["kept"] if is_best else None, "warnings": []}
