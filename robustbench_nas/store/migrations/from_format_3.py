"""From format 3 of records to format 4, whose proofs can be trusted, and which note no reads."""

from pathlib import Path
from typing import Any

from robustbench_nas.core.warning_codes import Code


def record(stored: dict[str, Any], file: Path) -> None:
    stored.pop("reads", None)
    result = stored["result"]
    if "subject" in result:
        result["tested"] = result.pop("subject")
    if result.pop("proved", None):
        withdrawn = Code.WITHDRAWN_PROOF(
            "These proofs were made by a version of rbnas that could give false ones. Run the command again."
        )
        result |= {"figures": {"": {}}, "warnings": [withdrawn.model_dump()]}
