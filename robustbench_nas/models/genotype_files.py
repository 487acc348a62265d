"""Reading a genotype from our JSON, or from the text of DARTS's code."""

from pathlib import Path

from pydantic import TypeAdapter, ValidationError

from robustbench_nas.core.errors import InputError, first_reason
from robustbench_nas.core.genotype import AnyGenotype, DartsGenotype, Genotype, SpaceGenotype
from robustbench_nas.models.cells.darts_text import darts_fields
from robustbench_nas.plugins import components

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
        return _GENOTYPE.validate_python(darts_fields(text))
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
    if isinstance(genotype, DartsGenotype):
        return genotype
    if isinstance(genotype, Genotype):
        components.trust("ops", genotype.ops, [components.resolve("ops", op, folder) for op in genotype.ops])
        if not set(genotype.denoise_after) <= set(range(len(genotype.cells))):
            raise InputError(f"denoise_after must name cells from 0 to {len(genotype.cells) - 1}.")
        return genotype
    # The space's code may have changed since the search, and results must be keyed by what it is now.
    space = components.locate("spaces", genotype.space.name, folder)[0]
    components.trust("spaces", [space.name], [space])
    space = space.model_copy(update={"options": genotype.space.options})
    return SpaceGenotype(space=space, values=genotype.values)
