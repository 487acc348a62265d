"""From format 1 of records and checkpoints to format 2. The stored files stay as they are."""

import json
import re
from pathlib import Path
from typing import Any, Protocol, TypeVar

from pydantic import BaseModel

from robustbench_nas.core.caveats import Code
from robustbench_nas.core.component import Component, UsedFile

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


class _Spec(Protocol):
    @property
    def key(self) -> str: ...

    def model_dump(self) -> dict[str, Any]: ...

    @classmethod
    def model_validate_json(cls, json_data: bytes, /) -> Any: ...


Spec = TypeVar("Spec", bound=_Spec)


def spec_as_stored(spec: Spec, stages: Path) -> Spec:
    """Format 1 left the other files that a plugin uses out of a stage's key.

    This gives that spec if its stage saved its work after each of those files last changed, and else `spec`.
    """
    uses: list[UsedFile] = []
    earlier = without_uses(spec, uses)
    if not uses:
        return spec
    folder = stages / earlier.key
    try:
        stored = spec.model_validate_json((folder / "spec.json").read_bytes())
        work = filter(Path.exists, (folder / "result.json", folder / "checkpoint.pt"))
        saved = min(file.stat().st_mtime for file in work)
        unchanged = all(used.path and Path(used.path).stat().st_mtime < saved for used in uses)
    except (OSError, ValueError):
        return spec
    # The paths must agree too, since format 1 gave equal files in two folders one key.
    return earlier if unchanged and stored.model_dump() == earlier.model_dump() else spec


def without_uses(value: Any, uses: list[UsedFile]) -> Any:
    """What it takes out is added to `uses`."""
    if isinstance(value, Component):
        uses += value.uses
        return value.model_copy(update={"uses": ()})
    if isinstance(value, BaseModel):
        before = len(uses)
        fields = {name: without_uses(getattr(value, name), uses) for name in type(value).model_fields}
        # A copy would keep a spec's cached key.
        return type(value).model_construct(**fields) if len(uses) > before else value
    return tuple(without_uses(item, uses) for item in value) if isinstance(value, tuple) else value
