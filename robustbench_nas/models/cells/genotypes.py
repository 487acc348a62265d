"""Reading a genotype and changing its depth."""

from pathlib import Path

from pydantic import ValidationError

from robustbench_nas.core.errors import InputError, first_reason
from robustbench_nas.core.genotype import Genotype
from robustbench_nas.plugins import components


def with_depth(genotype: Genotype, cells: int) -> Genotype:
    """The genotype with its non-reducing cells repeated, or dropped, evenly."""
    if cells == len(genotype.cells):
        return genotype
    normal = [index for index, cell in enumerate(genotype.cells) if not cell.reduction]
    reducing = [index for index, cell in enumerate(genotype.cells) if cell.reduction]
    wanted = cells - len(reducing)
    if wanted < 0:
        raise InputError(
            f"This genotype has {len(reducing)} reducing cells, so it needs at least that many cells."
        )
    if not normal:
        raise InputError(f"Every cell of this genotype reduces, so it can only have {len(reducing)} cells.")
    order = sorted(
        reducing + [normal[(2 * slot + 1) * len(normal) // (2 * wanted)] for slot in range(wanted)]
    )
    # A denoising block follows the last copy of its cell, or what came before a dropped one.
    denoise_after = {sum(index <= cell for index in order) - 1 for cell in genotype.denoise_after} - {-1}
    return Genotype(
        cells=tuple(genotype.cells[index] for index in order), denoise_after=tuple(sorted(denoise_after))
    )


def read_genotype(path: Path) -> Genotype:
    try:
        genotype = Genotype.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"Cannot read the genotype {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"The genotype {path} is not UTF-8 text. Save it as UTF-8.") from None
    except ValidationError as error:
        place, reason = ".".join(map(str, error.errors()[0]["loc"])) or "the top", first_reason(error)
        raise InputError(f"{path} is not a genotype that this version reads. At {place}: {reason}.") from None
    try:
        _check(genotype, path.parent)
    except InputError as error:
        raise InputError(f"In the genotype {path}: {error}") from None
    return genotype


def _check(genotype: Genotype, folder: Path) -> None:
    # The user has named this file, so it may use ops from the files beside it.
    components.trust("ops", genotype.ops, [components.resolve("ops", op, folder) for op in genotype.ops])
    if not set(genotype.denoise_after) <= set(range(len(genotype.cells))):
        raise InputError(f"denoise_after must name cells from 0 to {len(genotype.cells) - 1}.")
