"""Changing the depth of a genotype of the paper's cells."""

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import Genotype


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
