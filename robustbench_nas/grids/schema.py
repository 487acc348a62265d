"""The keys of a grid file."""

from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.core.manifest import Layout, TableName, Target
from robustbench_nas.core.values import Count, Frozen, Number
from robustbench_nas.plugins.objects import label
from robustbench_nas.plugins.options import PluginRef, unquoted
from robustbench_nas.searching.settings import CELL_KEYS, PAPERS_STRATEGIES, SHARED_WEIGHTS, SearchSettings
from robustbench_nas.training.settings import TrainSettings

BLACK_BOX = " (black-box)"
COPY = "copy"
MAX_SEEDS = 10_000


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _target(value: Any) -> Any:
    classes = value if isinstance(value, list) else [value]
    if value not in (None, "random", "next") and any(type(one) is not int or one < 0 for one in classes):
        raise ValueError('a target is "random", "next", the number of a class, or one for each image')
    return value


Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Numbers = Annotated[tuple[Number, ...], BeforeValidator(_as_list)]


class AttackColumn(NamedTuple):
    attack: str
    is_black_box: bool = False
    target: Target | None = None

    @classmethod
    def parse(cls, text: str) -> "AttackColumn":
        return cls(text.removesuffix(BLACK_BOX), True) if text.endswith(BLACK_BOX) else cls(text)

    def __str__(self) -> str:
        name = label(self.attack) + (BLACK_BOX if self.is_black_box else "")
        target = "given" if isinstance(self.target, tuple) else self.target
        return name if target is None else f"{name} (target {target})"


class Aliases(Frozen):
    """Names for tables to show, and what each stands for."""

    strategies: dict[str, str] = Field(default_factory=dict)
    models: dict[str, str] = Field(default_factory=dict)
    defenses: dict[str, str] = Field(default_factory=dict)
    attacks: dict[str, str] = Field(default_factory=dict)


class Setup(Frozen):
    """What to cross, and how. These keys may stand at any level of a grid; the innermost wins."""

    dataset: str
    eps: Number
    test_eps: Number | None = None
    norm: str = "linf"
    test_norm: str | None = None
    test_images: Count | None = None
    test_batch_size: Count | None = None
    strategies: Names = ()
    seeds_per_search: Count = 1
    models: Names = ()
    defenses: Names = ("pgd",)
    attacks: Names = ()
    ranking_attack: str = "cascade"
    see_through: bool = True
    stand_in: str | None = None
    averaged_passes: Annotated[Count, Field(le=1000)] | None = None
    target: Annotated[Target | None, BeforeValidator(_target)] = None
    measurements: Names = ()
    distances: bool = False
    corruptions: Annotated[str, Field(min_length=1)] | None = None
    per_class: bool = False
    compare_attacks: bool = False
    keep_images: bool = False
    transfer_from: str = COPY
    label: str | None = None
    recipe: str | None = None
    defaults: Literal["chosen", "fixed"] = "chosen"
    judge_epochs: Annotated[tuple[Literal["best", "last"], ...], BeforeValidator(_as_list)] = ()
    pretrained: bool = False
    weights: str | None = None
    mean: Numbers | None = None
    std: Numbers | None = None
    threads: Annotated[Count, Field(le=256)] = 1
    aliases: Aliases = Aliases()
    search: SearchSettings = SearchSettings()
    network: NetworkSize = NetworkSize()
    train: TrainSettings = TrainSettings()


class Block(Setup):
    """Some rows of a table."""

    setup: str | None = None

    @property
    def chooses(self) -> bool:
        """Whether what is left out is chosen from the network, the data and the threat model."""
        return self.defaults == "chosen"

    @property
    def is_given(self) -> bool:
        """Whether the models come with their weights, and so are not trained."""
        return self.pretrained or self.weights is not None

    @property
    def columns(self) -> list[AttackColumn]:
        """The ranking attack comes last."""
        names = [*(name for name in self.attacks if name != self.ranking_attack), self.ranking_attack]
        return [AttackColumn.parse(name) for name in names if name]

    @property
    def has_black_box(self) -> bool:
        return any(column.is_black_box for column in self.columns)

    @property
    def speaks_of_the_papers_search(self) -> bool:
        """Whether it names one of the paper's strategies, its scorer, or a key of its cells."""
        names = [
            *(self.aliases.strategies.get(name, name) for name in self.strategies),
            self.search.scorer or "",
        ]
        return bool(
            {PluginRef.parse(name).name for name in names} & {*PAPERS_STRATEGIES, SHARED_WEIGHTS}
            or self.search.model_fields_set.intersection(CELL_KEYS)
            or self.network.model_fields_set
        )

    def names_used(self) -> dict[str, set[str]]:
        """By kind, the names that an alias could stand behind."""
        attacks = {column.attack for column in self.columns}
        teachers = filter(None, (_teacher(self.aliases.attacks.get(name, name)) for name in attacks))
        return {
            "strategies": {*self.strategies},
            "models": {*self.models, self.transfer_from, self.stand_in or COPY} - {COPY},
            "defenses": {*self.defenses, self.search.defense, *teachers},
            "attacks": attacks,
        }


def _teacher(attack: str) -> str | None:
    """The defense that a learned attack names."""
    try:
        return unquoted(PluginRef.parse(attack).options.get("defense", ""))
    except InputError:
        return None  # Planning reports it, with its place in the file.


class TableHead(Frozen):
    title: str | None = None
    caption: str | None = None
    layout: Layout = "attacks"
    show_cost: bool = True
    show_minimum: bool = False
    show_loss: bool = False
    sweep: Annotated[Numbers, Field(max_length=100)] = ()
    sweep_name: str = "x"
    published: str | None = None


def _seed_list(value: Any) -> Any:
    """A count stands for the seeds from 0."""
    seeds = range(value) if type(value) is int and value <= MAX_SEEDS else value
    if not isinstance(seeds, range | list) or not 1 <= len(seeds) <= MAX_SEEDS:
        raise ValueError(f"give a count from 1 to {MAX_SEEDS:,}, or a list such as [3, 7]")
    if any(type(seed) is not int or not 0 <= seed < 2**63 for seed in seeds) or len(set(seeds)) < len(seeds):
        raise ValueError("seeds are whole numbers from 0 up, each listed once")
    return tuple(seeds)


class GridHead(Frozen):
    format: Literal[1] = 1
    seeds: Annotated[tuple[int, ...], BeforeValidator(_seed_list)] = (0,)
    reduced: str | None = None
    default_profile: str | None = None
    cpu_profile: str | None = None


# The three below are never built. They say where each key may stand.
class TableKeys(Block, TableHead):
    rows: dict[str, Block]


class LayerKeys(Block, GridHead):
    setups: dict[str, Setup]
    tables: dict[TableName, TableKeys]


class FileKeys(LayerKeys):
    extends: str
    profiles: dict[str, LayerKeys]
