"""Finding a stage under the key that format 1 gave it, which left out the other files that a plugin uses."""

from pathlib import Path
from typing import Any

from robustbench_nas.core.component import Component, UsedFile
from robustbench_nas.stages.specs import SPEC, DataRef, Spec
from robustbench_nas.store.run_folder import RunFolder


def under_earlier_key(spec: Spec, run: RunFolder) -> Spec:
    """The stored spec, if its stage saved its work after each of those files last changed; else `spec`."""
    uses: list[UsedFile] = []
    fields = {name: _without_uses(getattr(spec, name), uses) for name in type(spec).model_fields}
    if not uses:
        return spec
    earlier = type(spec)(**fields)
    stage = run.stage(earlier.key)
    try:
        stored = SPEC.validate_json(stage.spec_file.read_bytes())
        saved = min(
            file.stat().st_mtime for file in (stage.record_file, stage.checkpoint_file) if file.exists()
        )
        unchanged = all(used.path and Path(used.path).stat().st_mtime < saved for used in uses)
    except (OSError, ValueError):
        return spec
    # The paths must agree too, since format 1 gave equal files in two folders one key.
    return earlier if unchanged and stored.model_dump() == earlier.model_dump() else spec


def _without_uses(value: Any, uses: list[UsedFile]) -> Any:
    if isinstance(value, Component):
        uses += value.uses
        return value.model_copy(update={"uses": ()})
    if isinstance(value, DataRef):
        return value.model_copy(update={"dataset": _without_uses(value.dataset, uses)})
    return tuple(_without_uses(item, uses) for item in value) if isinstance(value, tuple) else value
