"""The published rows that a table quotes: ours by their name, or the user's from a file."""

from pathlib import Path

from pydantic import ValidationError

from robustbench_nas.core.errors import InputError, first_reason
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.published import Published, load_published
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.grids.reading import parse_toml, read_grid_text


def quoted_rows(name: str, layout: str, folder: Path) -> Published:
    is_a_file = name.lower().endswith(".toml")
    published = _from_a_file(user_path(name, folder)) if is_a_file else load_published(name)
    fitting = "attacks" if is_a_file or published.rows[0].clean is not None else "time"
    if layout != fitting:
        raise InputError(f"the published results {name!r} fit only the layout {fitting!r}.")
    for number, row in enumerate(published.rows, start=1):
        if layout == "attacks" and not 1 < max((row.clean or 0, *row.attacks.values())) <= 100:
            raise InputError(f"write the accuracies in row {number} of {name} in percent, such as 53.08.")
        if row.threat:
            ThreatModel.parse(row.threat.eps, row.threat.norm, folder)
        if len({"clean", *map(str.casefold, row.attacks)}) <= len(row.attacks):
            raise InputError(
                f"in row {number} of {name}, each attack needs a name of its own, and not clean."
            )
    return published


def _from_a_file(path: Path) -> Published:
    if not path.is_file():
        raise InputError(f"there is no file {path} of published rows.")
    try:
        return Published.model_validate(parse_toml(read_grid_text(path), path))
    except ValidationError as error:
        place = " ".join(
            str(part + 1 if isinstance(part, int) else part) for part in error.errors()[0]["loc"]
        )
        raise InputError(
            f"in {path.name}, at {place.replace('rows ', 'row ')}: {first_reason(error).rstrip('.')}."
        ) from None
