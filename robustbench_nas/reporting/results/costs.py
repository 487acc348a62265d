"""What a row's models cost to run and to train, and whether rows differ too much in that to compare."""

from collections.abc import Iterator, Mapping, Sequence

from pydantic import Field

from robustbench_nas.core.values import Frozen
from robustbench_nas.reporting.results.stage_results import StageResults
from robustbench_nas.reporting.results.statistic import Statistic

_UNLIKE_SIZES, _UNLIKE_TIMES = 3, 2
_SHORTEST = 30  # The time of a shorter training is mostly that of its start.


class Costs(Frozen):
    """Each is None where it is unknown, as the training time of a checkpoint is."""

    multiply_adds: Statistic | None = Field(None, exclude_if=lambda cost: cost is None)
    training_seconds: Statistic | None = Field(None, exclude_if=lambda cost: cost is None)


def costs_of(models: Mapping[int, str], results: StageResults) -> dict[str, Statistic | None]:
    """Returns the fields of `Costs`."""
    return {
        "multiply_adds": results.known(models, lambda stage: stage.multiply_adds),
        "training_seconds": results.known(models, lambda stage: stage.seconds if stage.is_trained else None),
    }


def unlike_costs(rows: Sequence[tuple[str, Costs]]) -> Iterator[str]:
    for field, words, ratio, least in (
        ("multiply_adds", "has {:.0f} times the multiply-adds of", _UNLIKE_SIZES, 0),
        ("training_seconds", "was trained {:.0f} times as long as", _UNLIKE_TIMES, _SHORTEST),
    ):
        known = sorted((cost.mean, name) for name, row in rows if (cost := getattr(row, field)) and cost.mean)
        if known and known[-1][0] >= max(least, ratio * known[0][0]):
            (low, cheapest), (high, dearest) = known[0], known[-1]
            yield f"The rows differ in cost: {dearest} {words.format(high / low)} {cheapest}."
