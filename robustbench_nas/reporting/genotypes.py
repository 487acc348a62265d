"""A genotype in words."""

from collections.abc import Iterator

from robustbench_nas.core.genotype import AnyGenotype, DartsGenotype, Genotype


def in_words(genotype: AnyGenotype) -> Iterator[str]:
    """Describes a genotype. A number in brackets is the node that an op reads."""
    if isinstance(genotype, Genotype):
        for number, cell in enumerate(genotype.cells, start=1):
            nodes = (" + ".join(f"{edge.op} ({edge.source})" for edge in node) for node in cell.nodes)
            yield f"Cell {number}{', reducing' if cell.reduction else ''}: {', '.join(nodes)}"
        return
    if isinstance(genotype, DartsGenotype):
        for name, edges in (("Normal", genotype.normal), ("Reducing", genotype.reduce)):
            for node, pair in enumerate(zip(edges[::2], edges[1::2], strict=True), start=2):
                yield f"{name} cell, node {node}: " + " + ".join(f"{op}({source})" for op, source in pair)
        return
    for key, value in genotype.values.items():
        parts = value if isinstance(value, list) else []
        if parts and all(isinstance(part, dict) for part in parts):
            for number, part in enumerate(parts, start=1):
                assert isinstance(part, dict)
                yield f"{key} {number}: " + ", ".join(f"{name} {item}" for name, item in part.items())
        else:
            yield f"{key}: {value}"
