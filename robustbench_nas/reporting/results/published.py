"""Figures that papers print, to stand beside measured ones."""

from pydantic import Field

from robustbench_nas.core.shipped import published_table
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Frozen


class PublishedRow(Frozen):
    """As printed: accuracies are percentages, and in a table of times the attacks' figures are seconds."""

    dataset: str
    threat: ThreatModel | None = None
    network: str
    defense: str | None = None
    transfer_source: str | None = None
    clean: float | None = None
    attacks: dict[str, float] = Field(default_factory=dict)
    epoch_seconds: float | None = None
    million_parameters: float | None = None
    search_cost: str | None = None
    search_method: str | None = None

    @property
    def minimum(self) -> float | None:
        return min(self.attacks.values(), default=None)


class Published(Frozen):
    source: str
    footnotes: tuple[str, ...]
    rows: tuple[PublishedRow, ...]


def load_published(name: str) -> Published:
    return Published.model_validate(published_table(name))
