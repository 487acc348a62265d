"""A run's manifest: which stage fills which cell of which table."""

from collections.abc import Iterable
from typing import Annotated, Literal

from pydantic import Field

from robustbench_nas.core.published import Published
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Frozen

# Stage keys and table names become file names, so both are restricted.
STAGE_KEY = "[a-z]+-[0-9a-f]{16}"
StageKey = Annotated[str, Field(pattern=f"^{STAGE_KEY}$")]
TABLE_NAME = r"^[A-Za-z0-9][A-Za-z0-9_-]{0,63}$"
TableName = Annotated[str, Field(pattern=TABLE_NAME)]
CERTIFY = "certify"
"""The measurement that proves images robust."""
DETAILS = ("norms", "classes", "targeted", "attacks", "candidates", "effects")
"""The tables of details that are no measurement's."""
Target = str | int | tuple[int, ...]
"""A target is "random", "next", a class, or a class for each image."""
Layout = Literal["attacks", "cross", "time"]
"""A column for each attack; networks down and defenses across; or seconds in place of accuracies."""


class PlannedStage(Frozen):
    key: StageKey
    label: str
    parents: tuple[StageKey, ...] = ()


class StagesNeededError(Exception):
    """A stage cannot go on until these others are done. It has stored their specs."""

    def __init__(self, stages: list[PlannedStage], fraction: float) -> None:
        self.stages, self.fraction = stages, fraction


class SeedRun(Frozen):
    """The stages behind one seed of one row."""

    seed: int
    search: StageKey | None
    model: StageKey
    clean: StageKey
    attacks: dict[str, StageKey]
    """The stage of each attack, by its column's name. A column that the row lacks is absent."""
    counted: dict[str, StageKey] = Field(default_factory=dict)
    """The stages of the attacks whose passes are counted."""
    targeted: dict[str, str] = Field(default_factory=dict)
    """For the column of each targeted attack, that of the same attack without a target."""
    measurements: dict[TableName, StageKey] = Field(default_factory=dict)
    earlier: tuple[StageKey, ...] = ()
    """The attacks that earlier commands made on this model under this threat. What they broke stays broken.
    """

    @property
    def keys(self) -> list[str]:
        named = (self.search, self.model, self.clean, *self.measurements.values())
        return [*filter(None, named), *self.attacks.values(), *self.counted.values(), *self.earlier]

    def after(self, earlier: "SeedRun") -> "SeedRun":
        """Adds whatever else `earlier` measured, which must be of the same weights on the same images."""
        names = (*ADDING_UP, "targeted")
        joined = self.model_copy(
            update={name: getattr(earlier, name) | getattr(self, name) for name in names}
        )
        return joined.remembering([*earlier.attacks.values(), *earlier.earlier])

    def remembering(self, attacks: Iterable[str]) -> "SeedRun":
        keys = dict.fromkeys([*self.earlier, *attacks])
        return self.model_copy(
            update={"earlier": tuple(key for key in keys if key not in self.attacks.values())}
        )


ADDING_UP = ("attacks", "counted", "measurements")
"""The fields of a `SeedRun` to which further evaluations add stages."""


class SweepPoint(Frozen):
    name: str
    value: float

    def __str__(self) -> str:
        return f"{self.name}={self.value:g}"


class Row(Frozen):
    network: str
    defense: str
    strategy: str | None
    """The search strategy that found the network, or None for a fixed network."""
    dataset: str
    test_set: str
    """A fingerprint, which is equal for rows that are evaluated on the very same images."""
    threat: ThreatModel
    """The threat model under which the row is attacked."""
    training_eps: float | None = None
    """The eps that the row was trained at, or None if that is the eps of the attacks."""
    sweep: SweepPoint | None = None
    transfer_source: str | None = None
    """Where the row's black-box columns come from: "copy" or a model's name."""
    per_class: bool = False
    runs: tuple[SeedRun, ...]


class Table(Frozen):
    name: TableName
    title: str
    caption: str | None = None
    """The caption, which takes the place of the title in LaTeX."""
    latex_caption: str | None = None
    layout: Layout = "attacks"
    columns: tuple[str, ...]
    show_cost: bool = True
    """Whether to show the sizes of the networks, and the cost of training and searching."""
    show_minimum: bool = False
    show_loss: bool = False
    expected_order: tuple[str, ...] = ()
    published: str | Published | None = None
    """The entry of published.toml to show below the measured rows, or the rows of a user's file."""
    rows: tuple[Row, ...]


class ImageSet(Frozen):
    """What reports need to know of a set of test images."""

    class_names: tuple[str, ...] = ()
    is_unequal: bool = False
    """Whether its classes differ so much in size that plain accuracy could mislead."""
    leaderboard: str | None = None
    """The dataset's name on RobustBench, if it has a leaderboard there."""
    is_official: bool = False
    """Whether these are the very images of that leaderboard."""


class Manifest(Frozen):
    format: Literal[3] = 3
    grid: str
    profile: str | None
    grid_digest: str
    grid_text: str | None = None
    """The grid file, so that a report can be reproduced without it."""
    command: str
    reduced: str | None
    """How the run falls short of the full settings. Every table repeats it."""
    adds_up: bool = False
    """Whether later commands add to its rows, as evaluations do. Those have one run each."""
    tables: tuple[Table, ...]
    test_sets: dict[str, ImageSet] = Field(default_factory=dict)
    """The sets of test images, by their fingerprints."""
    stages: tuple[PlannedStage, ...]
    """The stages, with parents before their children."""
