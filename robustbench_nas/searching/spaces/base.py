"""A space as a search sees it: a strategy's tuple of integers gives a genotype."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence

from robustbench_nas.core.genotype import AnyGenotype


class SearchSpace(ABC):
    choices: tuple[int, ...]
    """How many options each decision has."""
    names: Sequence[tuple[str, Sequence[str]]]
    """What to call each decision and its options. Those with equal names have their effects pooled."""
    kind: type
    """The class of its genotypes."""

    @abstractmethod
    def genotype(self, choice: Sequence[int], seed: int) -> AnyGenotype:
        """A network as a search could end on it. `seed` settles whatever `choice` leaves open."""

    def drawn(self, seed: int) -> AnyGenotype:
        """A network from uniform choices."""
        draw = random.Random(seed)
        return self.genotype([draw.randrange(options) for options in self.choices], seed)
