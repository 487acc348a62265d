"""Figures that papers print, to stand beside measured ones."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from robustbench_nas.core.shipped import published_table
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Frozen, parse_number

Figure = Annotated[float, Field(ge=0, strict=True)]


def _as_typed(threat: Any) -> Any:
    is_whole = isinstance(threat, dict) and threat.keys() == {"norm", "eps"}
    return {"norm": str(threat["norm"]).lower(), "eps": parse_number(threat["eps"])} if is_whole else threat


class PublishedRow(Frozen):
    """As printed: accuracies are percentages, and in a table of times the attacks' figures are seconds."""

    dataset: str
    threat: Annotated[ThreatModel | None, BeforeValidator(_as_typed)] = None
    network: str
    defense: str | None = None
    transfer_source: str | None = None
    clean: Figure | None = None
    attacks: dict[str, Figure] = Field(default_factory=dict)
    epoch_seconds: float | None = None
    million_parameters: float | None = None
    search_cost: str | None = None
    search_method: str | None = None

    def under(self, attack: str) -> float | None:
        return next(
            (figure for name, figure in self.attacks.items() if name.casefold() == attack.casefold()), None
        )

    @property
    def minimum(self) -> float | None:
        return min(self.attacks.values(), default=None)


class Published(Frozen):
    source: str
    footnotes: tuple[str, ...] = ()
    rows: tuple[PublishedRow, ...] = Field(min_length=1, max_length=1000)


def load_published(name: str) -> Published:
    return Published.model_validate(published_table(name))
