"""Keeping a search under a number of parameters."""

from collections.abc import Sequence

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import AnyGenotype, GenotypeNetwork, NetworkSize
from robustbench_nas.core.values import Frozen
from robustbench_nas.models.building import build_model
from robustbench_nas.models.cost import count_parameters


class SizeCap(Frozen):
    """At most `parameters` in the final network, which is built at `size`."""

    parameters: int
    size: NetworkSize

    def discount(self, genotype: AnyGenotype, info: DataInfo) -> float:
        """What a trial's reward is multiplied by. It falls smoothly, so strategies can find the way back."""
        return min(1.0, self.parameters / self._count(genotype, info))

    def first_within(self, genotypes: Sequence[AnyGenotype], info: DataInfo) -> AnyGenotype:
        smallest = float("inf")
        for genotype in genotypes:
            smallest = min(smallest, self._count(genotype, info))
            if smallest <= self.parameters:
                return genotype
        raise InputError(
            f"No network tried has at most {self.parameters:,} parameters; the smallest has {smallest:,}. "
            "Raise search.max_parameters or lower network.channels."
        )

    def _count(self, genotype: AnyGenotype, info: DataInfo) -> int:
        return count_parameters(build_model(GenotypeNetwork(genotype=genotype, size=self.size), info, seed=0))
