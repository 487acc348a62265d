"""The keys of a grid file."""

import math
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BeforeValidator, Field

from robustbench_nas.core.durations import Duration
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.core.manifest import Layout, TableName, Target
from robustbench_nas.core.values import Count, Frozen, Number
from robustbench_nas.plugins.objects import label
from robustbench_nas.plugins.options import PluginRef, unquoted
from robustbench_nas.searching.settings import SearchSettings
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


def _seed_list(value: Any) -> Any:
    """Lists the seeds. A count stands for the seeds from 0."""
    seeds = range(value) if type(value) is int and value <= MAX_SEEDS else value
    if not isinstance(seeds, range | list) or not 1 <= len(seeds) <= MAX_SEEDS:
        raise ValueError(f"give a count from 1 to {MAX_SEEDS:,}, or a list such as [3, 7]")
    if any(type(seed) is not int or not 0 <= seed < 2**63 for seed in seeds) or len(set(seeds)) < len(seeds):
        raise ValueError("seeds are whole numbers from 0 up, each listed once")
    return tuple(seeds)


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


Values = Annotated[tuple[bool | int | float | str, ...], BeforeValidator(_as_list), Field(min_length=1)]


class Candidates(Frozen):
    """The values to try for each key or option."""

    train: dict[str, Values] = Field(default_factory=dict)
    defense: dict[str, Values] = Field(default_factory=dict)
    model: dict[str, Values] = Field(default_factory=dict)

    @property
    def count(self) -> int:
        """The number of combinations, which is 0 if nothing is to be tried."""
        lists = [values for _, part in self for values in part.values()]
        return math.prod(map(len, lists)) if lists else 0


class Setup(Frozen):
    """What to cross, and how. These keys may stand at any level of a grid; the innermost wins."""

    dataset: str
    """A dataset's name, an image folder or a file of arrays."""
    eps: Number
    """The perturbation budget, for pixels in [0, 1]. A fraction needs quotes, as in `"8/255"`."""
    test_eps: Number | None = None
    """The budget of the attacks that evaluate a model. By default, `eps`."""
    norm: str = "linf"
    """The kind of threat, in which `eps` is measured: `"linf"`, `"l2"`, `"l1"`, `"l0"` (a number of pixels),
    `"patch"` (the side of a square), or a plugin."""
    test_norm: str | None = None
    """The norm of the attacks that evaluate a model. By default, `norm`."""
    test_images: Count | None = None
    """Evaluate only the first so many test images."""
    test_batch_size: Count | None = None
    """How many test images are attacked at once. By default, a number that suits their size."""
    strategies: Names = ()
    """The search strategies to run. Each finds a network, which is then trained as `models` are."""
    seeds: Annotated[tuple[int, ...], BeforeValidator(_seed_list)] = (0,)
    """The seeds with which each row is repeated: a count, starting at seed 0, or a list such as `[3, 7]`."""
    seeds_per_search: Count = 1
    """How many consecutive seeds share one search. With `seeds = 6` and a value of 3, two searches run, and
    each network found is trained three times. Intervals count the mean of those three trainings as one
    sample."""
    models: Names = ()
    """Fixed networks: a name, `timm:NAME`, a genotype's file, or `file.py:factory`."""
    defenses: Names = ("pgd",)
    """The training methods to compare. Each network is trained with each defense."""
    attacks: Names = ()
    """The attacks to evaluate with, a column each. With the suffix ` (black-box)`, the adversarial examples
    are made on another model; see `transfer_from`."""
    ranking_attack: str = "cascade"
    """An attack that runs on every row, as the last column. `""` means none."""
    see_through: bool = True
    """Whether attacks work around a model's masked gradients, such as those of rounding."""
    stand_in: str | None = None
    """A model whose gradients the attacks follow, in place of the evaluated model's. Both get the same
    `weights`, `mean` and `std`."""
    averaged_passes: Annotated[Count, Field(le=1000)] | None = None
    """For a model with random outputs, how many forward passes the attacks average."""
    target: Annotated[Target | None, BeforeValidator(_target)] = None
    """Also run each attack as a targeted one: toward `"random"` classes, the `"next"` class, one class
    number, or a list with a class for each image."""
    measurements: Names = ()
    """Further measurements of each model, such as `file.py:name`."""
    certify: bool = False
    """Whether to prove images robust, for a lower bound beside the attacks' upper bound."""
    sigma: Number | None = None
    """Attack and certify each model's smoothed classifier, under Gaussian noise with this standard deviation.
    It needs the norm `"l2"`. The defense `gaussian` trains with this noise, unless it is given its own."""
    distances: bool = False
    """Whether to find each image's smallest adversarial perturbation."""
    corruptions: Annotated[str, Field(min_length=1)] | None = None
    """A folder of corrupted test images, laid out as CIFAR-10-C or ImageNet-C."""
    per_class: bool = False
    """Whether the report has robust accuracy by class."""
    compare_attacks: bool = False
    """Whether to count each attack's forward and backward passes, to compare their cost."""
    keep_images: bool = False
    """Whether each attack stores the adversarial images with which it fooled the model."""
    transfer_from: str = COPY
    """The model on which black-box attacks make their examples. `"copy"` is the row's own network; any other
    value names a network as in `models`. Either is trained with the row's defense, from another seed."""
    label: str | None = None
    """The name of the network in tables."""
    recipe: str | None = None
    """The name of a ready-made set of keys, such as a paper's; `rbnas list recipes` shows them. The recipe
    fills in the network, defense, data, eps and training keys that you leave out."""
    defaults: Literal["chosen", "fixed"] = "chosen"
    """Where the `[train]` and `[search]` keys that you leave out come from. With `"chosen"`, rbnas picks
    values that suit the network, the data and eps. With `"fixed"`, they are the same for every task: the
    listed defaults, which follow the ABanditNAS paper."""
    judge_epochs: Annotated[tuple[Literal["best", "last"], ...], BeforeValidator(_as_list)] = ()
    """Which epochs of a training are evaluated. `["best", "last"]` gives a row for each. By default, the
    epoch that `train.keep` names."""
    pretrained: bool = False
    """Whether the models bring their own weights, as a model file does. They are then not trained."""
    weights: str | None = None
    """A checkpoint for the only entry of `models`, which is then evaluated and not trained."""
    mean: Numbers | None = None
    """For a model that comes with weights: the mean to subtract from its input pixels."""
    std: Numbers | None = None
    """For a model that comes with weights: the standard deviation to divide its input pixels by."""
    training_time: Duration | None = None
    """How long each training takes in one process on this machine, such as `"5m"`, unless you set
    `train.epochs`. Under a `time_budget`, these times are only proportions."""
    threads: Annotated[Count, Field(le=256)] = 1
    """CPU threads for each stage. The number affects rounding, so a change computes everything again."""
    processes: Annotated[Count, Field(le=1024)] = 1
    """How many processes share each training, each on a GPU of its own if there are any. The batch size stays
    that of all together."""
    candidates: Candidates = Candidates()
    """Lists under `candidates.train.KEY`, `candidates.defense.OPTION` and `candidates.model.OPTION`.
    Of all their combinations, each row keeps the most robust on held-out training images."""
    aliases: Aliases = Aliases()
    """`aliases.KIND.NAME` says what a name in the tables stands for. KIND is `strategies`, `models`,
    `defenses` or `attacks`."""
    search: SearchSettings = SearchSettings()
    network: NetworkSize = NetworkSize()
    train: TrainSettings = TrainSettings()


class Block(Setup):
    """Some rows of a table."""

    setup: str | None = None
    """The name of a shared group of keys. `setup = "small"` gives a table or its rows all the keys under
    `[setups.small]`."""

    @property
    def chooses(self) -> bool:
        """Whether what is left out is chosen from the network, the data and the threat model."""
        return self.defaults == "chosen"

    @property
    def is_given(self) -> bool:
        """Whether the models come with their weights, and so are not trained."""
        return self.pretrained or self.weights is not None

    @property
    def has_a_length(self) -> bool:
        """Whether `train.epochs` is set, so that no time sets it."""
        return "epochs" in self.train.model_fields_set

    @property
    def has_a_race(self) -> bool:
        """Whether it names no network, so that rbnas must choose one within a time budget."""
        return not (self.models or self.strategies or self.is_given)

    @property
    def columns(self) -> list[AttackColumn]:
        """The attacks' columns, of which the ranking attack's comes last."""
        names = [*(name for name in self.attacks if name != self.ranking_attack), self.ranking_attack]
        return [AttackColumn.parse(name) for name in names if name]

    @property
    def has_black_box(self) -> bool:
        return any(column.is_black_box for column in self.columns)

    def names_used(self) -> dict[str, set[str]]:
        """Returns, by kind, the names that an alias could stand behind."""
        attacks = {column.attack for column in self.columns}
        teachers = filter(None, (_teacher(self.aliases.attacks.get(name, name)) for name in attacks))
        return {
            "strategies": {*self.strategies},
            "models": {*self.models, self.transfer_from, self.stand_in or COPY} - {COPY},
            "defenses": {*self.defenses, self.search.defense, *teachers},
            "attacks": attacks,
        }


def _teacher(attack: str) -> str | None:
    """Returns the defense that a learned attack names."""
    try:
        return unquoted(PluginRef.parse(attack).options.get("defense", ""))
    except InputError:
        return None  # Planning reports it, with its place in the file.


class TableHead(Frozen):
    title: str | None = None
    """The table's heading. By default, the NAME in `[tables.NAME]`."""
    caption: str | None = None
    """The caption of the LaTeX table, as plain text. By default, the title."""
    latex_caption: str | None = None
    """A caption that is LaTeX already, and is written as it stands. Put it in single quotes."""
    layout: Layout = "attacks"
    """What the columns are: `"attacks"` has one for each attack, `"cross"` one for each defense, and `"time"`
    gives seconds."""
    show_cost: bool = True
    """Whether to add columns for the parameters, the multiply-adds, and the time of training and search."""
    show_minimum: bool = False
    """Whether to add a column for the lowest accuracy among a row's attacks."""
    show_loss: bool = False
    """Whether to add a column for the adversarial loss on held-out images."""
    sweep: Annotated[Numbers, Field(max_length=100)] = ()
    """Up to 100 numbers. The rows are repeated for each number, which replaces `{x}` in their values, as in
    `test_eps = "{x}"`."""
    sweep_name: str = "x"
    """What the table calls the number that `sweep` varies."""
    expected_order: Names = ()
    """Names of the table's networks, best first, as a paper ranks them. The report says whether that order
    holds."""
    published: str | None = None
    """Published rows to show below the measured ones: an entry of `benchmarks/published.toml`, or a `.toml`
    file of yours."""


class GridHead(Frozen):
    format: Literal[1] = 1
    """The version of the grid file format."""
    time_budget: Duration | None = None
    """How long the whole command may take, such as `"15m"` or `"1h30m"`. It sets the lengths that you leave
    out. For rows that name no network, rbnas also chooses that, and the defense."""
    reduced: str | None = None
    """A note in your own words on how this run was cut down, such as `"Two epochs only."`. Every table shows
    the note; it changes no computation."""
    default_profile: str | None = None
    """The profile to use if the command has no `--profile`."""
    cpu_profile: str | None = None
    """The profile to use in place of `default_profile` on a machine without a GPU."""


# The three below are never built. They say where each key may stand.
class TableKeys(Block, TableHead):
    rows: dict[str, Block]
    """`[tables.NAME.rows.GROUP]` holds the keys for one group of the table's rows. GROUP is a name of your
    choice."""


class LayerKeys(Block, GridHead):
    setups: dict[str, Setup]
    """`[setups.NAME]` holds keys that several tables share. A table takes them with `setup`."""
    tables: dict[TableName, TableKeys]
    """`[tables.NAME]` holds the keys of one table, which the report writes as `NAME.tex`, `NAME.csv` and so
    on. A grid without any has one table, called `table`."""


class FileKeys(LayerKeys):
    extends: str
    """The name of a built-in grid to start from. Your file inherits all of that grid but its tables."""
    profiles: dict[str, LayerKeys]
    """`[profiles.NAME]` holds keys that replace the file's own under `--profile NAME`."""
