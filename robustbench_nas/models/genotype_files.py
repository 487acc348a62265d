"""Reading a genotype from our JSON, or from the text of DARTS's code."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from robustbench_nas.core.errors import InputError, first_reason
from robustbench_nas.core.genotype import AnyGenotype, DartsGenotype, Genotype, SpaceGenotype
from robustbench_nas.core.paths import user_path
from robustbench_nas.models.cells.darts_text import darts_fields
from robustbench_nas.plugins import components
from robustbench_nas.plugins.registry import Kind

SUFFIXES = (".json", ".txt")
MOST_BYTES = 10**7
_GENOTYPE: TypeAdapter[AnyGenotype] = TypeAdapter(AnyGenotype)


def read_genotype(path: Path) -> AnyGenotype:
    try:
        if path.stat().st_size > MOST_BYTES:
            raise InputError(f"a genotype has at most {MOST_BYTES // 10**6} MB.")
        text = path.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("{") or path.suffix.lower() == ".json":
            return trusted_genotype(_GENOTYPE.validate_json(text), path.parent)
        fields = {name: _flat(value) for name, value in darts_fields(text).items()}
        return trusted_genotype(_GENOTYPE.validate_python(fields), path.parent)
    except OSError as error:
        raise InputError(f"Cannot read the genotype {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The genotype {path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValidationError as error:
        # The place starts with the kind of genotype.
        place, reason = ".".join(map(str, error.errors()[0]["loc"][1:])) or "the top", first_reason(error)
        raise InputError(f"{path} is not a genotype that this version reads. At {place}: {reason}.") from None
    except InputError as error:
        raise InputError(f"In the genotype {path}: {error}") from None


def trusted_genotype(genotype: AnyGenotype, folder: Path) -> AnyGenotype:
    """The user has named the genotype's file, so it may use ops or a space from the files in `folder`."""
    for op in genotype.ops:
        _refuse_outside("ops", op, folder)
    components.trust("ops", genotype.ops, [components.resolve("ops", op, folder) for op in genotype.ops])
    if isinstance(genotype, DartsGenotype):
        return genotype
    if isinstance(genotype, Genotype):
        if not set(genotype.denoise_after) <= set(range(len(genotype.cells))):
            raise InputError(f"denoise_after must name cells from 0 to {len(genotype.cells) - 1}.")
        return genotype
    # The space's code may have changed since the search, and results must be keyed by what it is now.
    _refuse_outside("spaces", genotype.space.name, folder)
    space = components.locate("spaces", genotype.space.name, folder)[0]
    components.trust("spaces", [space.name], [space])
    space = space.model_copy(update={"options": genotype.space.options})
    return SpaceGenotype(space=space, values=genotype.values)


def _refuse_outside(kind: Kind, text: str, folder: Path) -> None:
    parts = components.in_a_file(kind, text)
    if parts and not Path(os.path.normpath(user_path(parts["file"], folder.absolute()))).is_relative_to(
        os.path.normpath(folder.absolute())
    ):
        raise InputError(
            f"it names code outside its own folder, {parts['file']}. If you trust that file, copy it "
            "beside the genotype, and name it there without its folders."
        )


def _flat(edges: Any) -> Any:
    """Many search scripts print a list of two edges for each node."""
    with suppress(TypeError, ValueError, LookupError):
        if all(
            isinstance(first[0], str) and len(first) == len(second) == 2 and not isinstance(first, str)
            for first, second in edges
        ):
            return [edge for node in edges for edge in node]
    return edges
