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
    classes = _as_list(value)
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
    """A dataset's name, an image folder or a file of arrays."""
    eps: Number
    """The perturbation budget, for pixels in [0, 1]. A fraction needs quotes, as in `"8/255"`."""
    test_eps: Number | None = None
    """The budget of the attacks, if it is not that of the training."""
    norm: str = "linf"
    """`"linf"`, `"l2"` or `"l1"`."""
    test_norm: str | None = None
    """The norm of the attacks, if it is not that of the training."""
    test_images: Count | None = None
    """Evaluate only the first so many test images."""
    test_batch_size: Count | None = None
    """By default it suits the images' size."""
    strategies: Names = ()
    """Search strategies. Each finds a network."""
    seeds_per_search: Count = 1
    """How many seeds train the network that one search found. Intervals count their mean as one draw."""
    models: Names = ()
    """Fixed networks: a name, `timm:NAME`, a genotype's file, or `file.py:factory`."""
    defenses: Names = ("pgd",)
    """Each network is trained with each of these."""
    attacks: Names = ()
    """A column each. With the suffix ` (black-box)`, the examples are made on another model."""
    ranking_attack: str = "cascade"
    """It runs on every row, as the last column. `""` leaves it out."""
    see_through: bool = True
    """Whether attacks get past masked gradients."""
    stand_in: str | None = None
    """A model whose gradients the attacks follow. It shares `weights`, `mean` and `std`."""
    averaged_passes: Annotated[Count, Field(le=1000)] | None = None
    """How many passes of a random model the attacks average."""
    target: Annotated[Target | None, BeforeValidator(_target)] = None
    """Each attack also runs toward `"random"` classes, the `"next"` one, one class, or one for each image."""
    measurements: Names = ()
    """Further measurements of each model, such as `file.py:name`."""
    distances: bool = False
    """Whether to find each image's smallest perturbation."""
    corruptions: Annotated[str, Field(min_length=1)] | None = None
    """A folder of corrupted test images, laid out as CIFAR-10-C or ImageNet-C."""
    per_class: bool = False
    """Whether the report has robust accuracy by class."""
    compare_attacks: bool = False
    """Whether to count each attack's passes."""
    keep_images: bool = False
    """Whether each attack's stage stores the images that it broke."""
    transfer_from: str = COPY
    """The source of black-box examples: a copy from another seed, or a model trained with the same
    defense."""
    label: str | None = None
    """What tables call the network."""
    recipe: str | None = None
    """It fills in the network, defense, data, eps and training keys that are left out."""
    defaults: Literal["chosen", "fixed"] = "chosen"
    """Whether the training keys that are left out are `"chosen"` for the task, or `"fixed"`."""
    judge_epochs: Annotated[tuple[Literal["best", "last"], ...], BeforeValidator(_as_list)] = ()
    """`["best", "last"]` gives a row for each, from one training."""
    pretrained: bool = False
    """Whether the models bring their own weights, as a model file does. They are then not trained."""
    weights: str | None = None
    """A checkpoint for the one model, which is then not trained."""
    mean: Numbers | None = None
    """What a model that has weights expects removed from its images."""
    std: Numbers | None = None
    """What it expects them divided by."""
    threads: Annotated[Count, Field(le=256)] = 1
    """CPU threads for each stage. It changes rounding, so a change computes everything again."""
    aliases: Aliases = Aliases()
    """`aliases.KIND.NAME` says what a name in the tables stands for. KIND is `strategies`, `models`,
    `defenses` or `attacks`."""
    search: SearchSettings = SearchSettings()
    network: NetworkSize = NetworkSize()
    train: TrainSettings = TrainSettings()


class Block(Setup):
    """Some rows of a table."""

    setup: str | None = None
    """The entry of `[setups]` whose keys these rows take."""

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
    """By default, the table's name."""
    caption: str | None = None
    """It stands in for the title in LaTeX."""
    layout: Layout = "attacks"
    """`"attacks"` has a column for each, `"cross"` has one for each defense, and `"time"` gives seconds."""
    show_cost: bool = True
    """Columns for parameters and search cost."""
    show_minimum: bool = False
    """A column for the lowest of a row's attacks."""
    show_loss: bool = False
    """A column for the adversarial loss on held-out training images."""
    sweep: Annotated[Numbers, Field(max_length=100)] = ()
    """Up to 100 numbers. The rows are repeated with each in place of `{x}`."""
    sweep_name: str = "x"
    """What the table calls that number."""
    published: str | None = None
    """An entry of `benchmarks/published.toml`, to show below the measured rows."""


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
    """The version of this file format."""
    seeds: Annotated[tuple[int, ...], BeforeValidator(_seed_list)] = (0,)
    """How many, from seed 0, or a list such as `[3, 7]`."""
    reduced: str | None = None
    """How the run falls short of the full settings. Every table repeats it."""
    default_profile: str | None = None
    """The profile to take if the command names none."""
    cpu_profile: str | None = None
    """The one to take instead where there is no GPU."""


# The three below are never built. They say where each key may stand.
class TableKeys(Block, TableHead):
    rows: dict[str, Block]


class LayerKeys(Block, GridHead):
    setups: dict[str, Setup]
    tables: dict[TableName, TableKeys]


class FileKeys(LayerKeys):
    extends: str
    profiles: dict[str, LayerKeys]
