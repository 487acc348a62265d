"""How far each row's held-out loss is above the lowest one."""

from collections.abc import Callable, Sequence

from robustbench_nas.core.uncertainty import paired_interval
from robustbench_nas.reporting.results.tables import MeasuredRow


def loss_gaps(rows: Sequence[MeasuredRow], name: Callable[[MeasuredRow], str]) -> str | None:
    """Compares the rows' losses seed by seed, since each seed holds out other images."""
    losses = [(row, row.held_out_loss) for row in rows if row.held_out_loss and row.held_out_loss.seeds > 1]
    if not losses:
        return None
    lowest, lowest_loss = min(losses, key=lambda pair: pair[1].mean or 0)
    gaps = []
    for row, loss in losses:
        seeds = sorted(loss.by_seed.keys() & lowest_loss.by_seed.keys())
        if row is not lowest and len(seeds) > 1:
            low, high = paired_interval(
                [loss.by_seed[seed] - lowest_loss.by_seed[seed] for seed in seeds],
                *([side.searches.get(seed) for seed in seeds] for side in (row, lowest)),
            )
            tie = ", a tie" * (low <= 0 <= high)
            gaps.append(f"{name(row)} {(low + high) / 2:.3f} ({low:.3f} to {high:.3f}{tie})")
    if not gaps:
        return None
    return (
        f"Held-out loss above that of {name(lowest)}, paired by seed, with 95% intervals: {'; '.join(gaps)}."
    )
