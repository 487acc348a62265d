"""Everything that a report says, as one JSON value."""

from typing import Literal

from pydantic import Field

from robustbench_nas.core.records import Environment
from robustbench_nas.core.values import Frozen
from robustbench_nas.reporting.details.table import DetailTable
from robustbench_nas.reporting.results.leaderboard import Ranking
from robustbench_nas.reporting.results.tables import TableResult, describe_hardware


class RunInfo(Frozen):
    grid: str
    profile: str | None
    command: str
    grid_text: str | None = Field(exclude=True)
    reduced: str | None
    environments: tuple[Environment, ...]

    @property
    def title(self) -> str:
        return f"{self.grid} ({self.profile})" if self.profile else self.grid

    @property
    def hardware(self) -> str:
        return "; ".join(dict.fromkeys(map(describe_hardware, self.environments))) or "nothing has run"

    @property
    def provenance(self) -> tuple[str, ...]:
        return (f"Command: {self.command}", f"Hardware: {self.hardware}")


class RunResults(Frozen):
    format: Literal[1] = 1
    run: RunInfo
    tables: tuple[TableResult, ...]
    leaderboard: tuple[Ranking, ...]
    joint_leaderboard: tuple[Ranking, ...] = Field((), exclude_if=lambda rankings: not rankings)
    """Rankings by the worst case per image over several kinds of threat."""
    details: tuple[DetailTable, ...] = ()

    @property
    def rankings(self) -> tuple[Ranking, ...]:
        return (*self.leaderboard, *self.joint_leaderboard)

    def to_json(self) -> str:
        return self.model_dump_json(indent=1) + "\n"

    def leaderboard_json(self) -> str:
        return self.model_dump_json(indent=1, exclude={"tables", "details"}) + "\n"

    def table_json(self, table: TableResult) -> str:
        alone = self.model_copy(update={"tables": (table,)})
        return alone.model_dump_json(indent=1, exclude={"leaderboard", "joint_leaderboard", "details"}) + "\n"
