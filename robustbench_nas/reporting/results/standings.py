"""What the paired tests say of a table's rows: who leads, what each factor adds, and if an order holds."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

from robustbench_nas.core.uncertainty import Sample, effect_intervals
from robustbench_nas.core.values import Frozen


class Entry(NamedTuple):
    """A row whose worst case is complete and reliable."""

    network: str
    defense: str
    sample: Sample
    is_searched: bool


class Standing(Frozen):
    """One row, or the mean of all rows with one network or one defense."""

    name: str
    mean: float
    interval: tuple[float, float]
    """The 95% interval of `mean`; for a network or a defense, that of `effect`."""
    effect: float
    """How far `mean` is above that of all."""
    is_behind: bool
    """Whether the first is clearly better."""


class Gap(Frozen):
    """How far a network leads one that it was expected to lead."""

    better: str
    worse: str
    lead: float
    is_clear: bool


class Standings(Frozen):
    """Each list starts with its best. Networks and defenses are listed only if the rows cross them."""

    rows: tuple[Standing, ...] = ()
    networks: tuple[Standing, ...] = ()
    defenses: tuple[Standing, ...] = ()
    left_out: tuple[str, ...] = ()
    """The defenses that are in no mean."""
    searched: tuple[Standing, ...] = ()
    """The rows whose networks were searched for, if they stand beside others."""
    expected: tuple[Gap, ...] = ()


def standings_of(entries: Sequence[Entry], expected_order: Sequence[str]) -> Standings:
    """A defense that any network lacks is in no mean, since means over unlike rows would not compare."""
    cells = {(entry.network, entry.defense): entry.sample for entry in entries}
    if len(cells) < len(entries) or not cells:  # Rows of one name could not be told apart in a sentence.
        return Standings()
    networks = list(dict.fromkeys(network for network, _ in cells))
    defenses = [
        defense
        for defense in dict.fromkeys(defense for _, defense in cells)
        if all((network, defense) in cells for network in networks)
    ]
    rows = _ranked({f"{network} + {defense}": sample for (network, defense), sample in cells.items()})
    if len(networks) < 2 or len(defenses) < 2:
        lone = {entry.network: entry.sample for entry in entries} if len(networks) == len(cells) else {}
        found = {entry.network: entry.sample for entry in entries if entry.is_searched and lone}
        searched = _ranked(found) if 1 < len(found) < len(entries) else ()
        return Standings(rows=rows, searched=searched, expected=_gaps(lone, expected_order))
    by_network = {one: Sample.mean_of([cells[one, other] for other in defenses]) for one in networks}
    by_defense = {one: Sample.mean_of([cells[other, one] for other in networks]) for one in defenses}
    return Standings(
        rows=rows,
        networks=_ranked(by_network, as_effects=True),
        defenses=_ranked(by_defense, as_effects=True),
        left_out=tuple(dict.fromkeys(defense for _, defense in cells if defense not in defenses)),
        expected=_gaps(by_network, expected_order),
    )


def _ranked(samples: Mapping[str, Sample], *, as_effects: bool = False) -> tuple[Standing, ...]:
    names = sorted(samples, key=lambda name: -samples[name].mean)
    ranked = [samples[name] for name in names]
    average = sum(sample.mean for sample in ranked) / len(ranked)
    intervals = effect_intervals(ranked) if as_effects else [sample.interval() for sample in ranked]
    return tuple(
        Standing(
            name=name,
            mean=sample.mean,
            interval=interval,
            effect=sample.mean - average,
            is_behind=ranked[0].differs_from(sample),
        )
        for name, sample, interval in zip(names, ranked, intervals, strict=True)
    )


def _gaps(samples: Mapping[str, Sample], order: Sequence[str]) -> tuple[Gap, ...]:
    """Nothing is said of an order while one of its networks has no result."""
    if not samples.keys() >= set(order):
        return ()
    return tuple(
        Gap(
            better=better,
            worse=worse,
            lead=samples[better].mean - samples[worse].mean,
            is_clear=samples[better].differs_from(samples[worse]),
        )
        for better, worse in combinations(order, 2)
    )
