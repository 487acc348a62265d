"""Expanding a grid into keyed stages. Work that rows share gets one key, and so runs once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import PlannedStage, Row, SeedRun, SweepPoint, Table
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.datasets import Split, load_split, open_dataset
from robustbench_nas.defenses.protocol import is_adversarial
from robustbench_nas.grids.grid import Grid, GridTable
from robustbench_nas.grids.schema import BLACK_BOX, Block
from robustbench_nas.grids.sweep import check_sweep_changes
from robustbench_nas.models.building import Architecture
from robustbench_nas.planning.names import ResolvedBlock, ops_of, resolve_block
from robustbench_nas.plugins.components import create
from robustbench_nas.search.size_cap import SizeCap
from robustbench_nas.stages.inputs import open_given
from robustbench_nas.stages.specs import (
    DataRef,
    EvaluateSpec,
    LoadSpec,
    SearchedNetwork,
    SearchSpec,
    Spec,
    TrainSpec,
)

MAX_STAGES = 100_000
PRETRAINED = "pretrained"


@dataclass
class Plan:
    tables: list[Table] = field(default_factory=list)
    specs: dict[str, Spec] = field(default_factory=dict)
    stages: list[PlannedStage] = field(default_factory=list)
    """Parents come before their children."""

    def add(self, spec: Spec, label: str) -> str:
        if spec.key not in self.specs:
            self.specs[spec.key] = spec
            self.stages.append(PlannedStage(key=spec.key, label=label, parents=spec.parents))
        return spec.key

    def leading_to(self, key: str) -> "Plan":
        """Just the stage `key` and its parents, with no tables."""
        needed = (*self.specs[key].parents, key)
        return Plan([], {k: self.specs[k] for k in needed}, [s for s in self.stages if s.key in needed])


def make_plan(grid: Grid, only: Sequence[str], data_dir: Path | None, *, judged_on: Split = "test") -> Plan:
    tables = grid.only(only)
    blocks = {place: block for table in tables for place, block in table.blocks.items()}
    _refuse_huge(grid, list(blocks.values()))
    resolved = {}
    # Every name is checked before any data is read or downloaded.
    for place, block in blocks.items():
        with _errors_at(place):
            resolved[place] = resolve_block(block, grid.folder)
    plan, data = Plan(), _DataRefs(data_dir)
    for table in tables:
        rows: list[Row] = []
        for place in table.blocks:
            with _errors_at(place):
                planner = _BlockPlanner(plan, resolved[place], data, table.points.get(place), judged_on)
                rows += planner.rows(range(grid.seeds))
        with _errors_at(f"{grid.name}, table {table.name}"):
            check_sweep_changes(rows)
        plan.tables.append(_table(table, [resolved[place] for place in table.blocks], rows))
    return plan


@contextmanager
def _errors_at(place: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _refuse_huge(grid: Grid, blocks: Sequence[Block]) -> None:
    stages = grid.seeds * sum(
        (len(block.strategies) + len(block.models)) * len(block.defenses) * (len(block.attacks) + 3)
        for block in blocks
    )
    if stages > MAX_STAGES:
        raise InputError(
            f"The grid {grid.name} has about {stages:,} stages; the limit is {MAX_STAGES:,}. "
            "Use fewer seeds, or split it."
        )


def _table(table: GridTable, blocks: Sequence[ResolvedBlock], rows: Sequence[Row]) -> Table:
    ranking = {resolved.block.ranking_attack for resolved in blocks}
    columns = dict.fromkeys(column for resolved in blocks for column in resolved.attacks)
    return Table(
        name=table.name,
        title=table.head.title or table.name,
        layout=table.head.layout,
        columns=tuple(sorted(columns, key=lambda column: column in ranking)),
        show_cost=table.head.show_cost,
        show_minimum=table.head.show_minimum,
        published=table.head.published,
        rows=tuple(rows),
    )


class _DataRefs:
    """Reads and fingerprints each split once."""

    def __init__(self, data_dir: Path | None) -> None:
        self.data_dir = data_dir
        self._known: dict[tuple[str, str, int | None], tuple[DataRef, int]] = {}

    def get(self, dataset: Component, split: Split, limit: int | None) -> tuple[DataRef, int]:
        """The reference, and how many images it stands for."""
        key = (dataset.model_dump_json(), split, limit)
        if key not in self._known:
            images = load_split(open_dataset(dataset, self.data_dir), split, limit)
            size = None if limit is None else len(images)
            reference = DataRef(dataset=dataset, split=split, limit=size, fingerprint=images.fingerprint())
            self._known[key] = reference, len(images)
        return self._known[key]


class _BlockPlanner:
    def __init__(
        self, plan: Plan, resolved: ResolvedBlock, data: _DataRefs, point: SweepPoint | None, judged_on: Split
    ) -> None:
        self.point = point
        self.plan, self.resolved, self.block, self.data = plan, resolved, resolved.block, data
        self.dataset = open_dataset(resolved.dataset, data.data_dir)
        self.test, _ = data.get(resolved.dataset, judged_on, self.block.test_images)

    def rows(self, seeds: range) -> Iterator[Row]:
        resolved = self.resolved
        for name, given in resolved.given.items():
            fingerprint = open_given(given, self.dataset)[1]
            spec = LoadSpec(data=self.test, threads=self.block.threads, path=given, fingerprint=fingerprint)
            key, first_defense = self.plan.add(spec, f"load {name}"), next(iter(resolved.defenses))
            runs = [self._judged(key, name, seed, self._source(None, first_defense, seed)) for seed in seeds]
            yield self._row(name, PRETRAINED, None, runs)
        for name, architecture in resolved.models.items():
            for defense in resolved.defenses:
                runs = [self._trained(architecture, name, defense, seed) for seed in seeds]
                yield self._row(name, defense, None, runs)
        for name, strategy in resolved.strategies.items():
            found = [self._searched(strategy, name, seed) for seed in seeds]
            for defense in resolved.defenses:
                runs = [self._trained(found[seed], name, defense, seed) for seed in seeds]
                yield self._row(name, defense, strategy.name, runs)

    def _row(self, name: str, defense: str, strategy: str | None, runs: Sequence[SeedRun]) -> Row:
        trained_apart = (
            self.block.test_eps is not None
            and not self.block.is_given
            and is_adversarial(create("defenses", self.resolved.defenses[defense]))
        )
        return Row(
            network=self.block.label or name,
            defense=f"{defense} (trained at {self.block.eps:g})" if trained_apart else defense,
            strategy=strategy,
            dataset=self.dataset.info.name,
            test_set=self.test.fingerprint,
            threat=self.resolved.test_threat,
            training_eps=None if self.resolved.test_threat == self.resolved.threat else self.block.eps,
            sweep=self.point,
            transfer_source=self.block.transfer_from if self.resolved.has_black_box else None,
            runs=tuple(runs),
        )

    def _training_data(self, section: str, held_out: int | None) -> DataRef:
        reference, images = self.data.get(self.resolved.dataset, "train", None)
        if 2 * (held_out or 2) > images:
            raise InputError(f"{section}.held_out must be at most half of the {images:,} training images.")
        return reference

    def _searched(self, strategy: Component, name: str, seed: int) -> SearchedNetwork:
        settings, size = self.block.search, self.block.network
        spec = SearchSpec(
            data=self._training_data("search", settings.held_out),
            threads=self.block.threads,
            strategy=strategy,
            defense=self.resolved.search_defense,
            ops=self.resolved.search_ops,
            threat=self.resolved.threat,
            # The defense's alias is no part of the work.
            settings=settings.model_copy(update={"defense": self.resolved.search_defense.name}),
            cap=SizeCap(parameters=settings.max_parameters, size=size) if settings.max_parameters else None,
            seed=seed,
        )
        label = f"search {self._where(name, seed)}"
        return SearchedNetwork(search=self.plan.add(spec, label), size=size)

    def _train(
        self, network: SearchedNetwork | Architecture, defense: Component, seed: int, label: str
    ) -> str:
        spec = TrainSpec(
            data=self._training_data("train", self.block.train.held_out),
            threads=self.block.threads,
            network=network,
            ops=ops_of(network),
            defense=defense,
            threat=self.resolved.threat,
            settings=self.block.train,
            seed=seed,
        )
        return self.plan.add(spec, f"train {label}")

    def _trained(
        self, network: SearchedNetwork | Architecture, name: str, defense: str, seed: int
    ) -> SeedRun:
        subject = f"{self.block.label or name} + {defense}"
        own = self.resolved.defenses[defense]
        model = self._train(network, own, seed, self._where(subject, seed))
        attackers = {
            column: self._train(network, teacher or own, seed, self._where(f"{name} for {column}", seed))
            for column, teacher in self.resolved.attackers.items()
        }
        search = network.search if isinstance(network, SearchedNetwork) else None
        return self._judged(
            model, subject, seed, self._source(network, defense, seed, name), search, attackers
        )

    def _source(
        self, network: SearchedNetwork | Architecture | None, defense: str, seed: int, name: str = ""
    ) -> str | None:
        """The independently trained model on which black-box examples are made."""
        if not self.resolved.has_black_box:
            return None
        source = self.resolved.source or network
        assert source is not None
        shown = self.block.transfer_from if self.resolved.source else f"a copy of {self.block.label or name}"
        label = self._where(f"{shown} + {defense}", seed)
        return self._train(source, self.resolved.defenses[defense], derive_seed(seed, "source"), label)

    def _judged(
        self,
        model: str,
        subject: str,
        seed: int,
        source: str | None,
        search: str | None = None,
        attackers: dict[str, str] | None = None,
    ) -> SeedRun:
        def evaluate(column: str, attack: Component | None) -> str:
            spec = EvaluateSpec(
                data=self.test,
                threads=self.block.threads,
                model=model,
                attack=attack,
                source=source if column.endswith(BLACK_BOX) else None,
                attacker=(attackers or {}).get(column),
                threat=self.resolved.test_threat,
                seed=seed,
            )
            return self.plan.add(spec, f"{column} on {self._where(subject, seed)}")

        clean = evaluate("clean", None)
        attacks = {column: evaluate(column, attack) for column, attack in self.resolved.attacks.items()}
        return SeedRun(seed=seed, search=search, model=model, clean=clean, attacks=attacks)

    def _where(self, subject: str, seed: int) -> str:
        return ", ".join(
            map(str, filter(None, (subject, self.point, self.dataset.info.name, f"seed {seed}")))
        )
