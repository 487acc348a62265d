"""Planning the stages behind the rows of one block."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any, Literal, cast

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import Row, SeedRun, SweepPoint
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.image_sets import describe_test_images
from robustbench_nas.defenses.protocol import is_adversarial
from robustbench_nas.evaluation.attacker_files import LEARNED, outside_a_grid
from robustbench_nas.evaluation.measurements.protocol import open_measurement
from robustbench_nas.grids.schema import AttackColumn, Block
from robustbench_nas.models.building import Architecture
from robustbench_nas.planning.budget.race import Race
from robustbench_nas.planning.budget.searches import within_budget
from robustbench_nas.planning.resolving.inputs import Inputs
from robustbench_nas.planning.resolving.names import ResolvedBlock
from robustbench_nas.planning.rows.candidates import candidates_of, labels_of, settings_tried
from robustbench_nas.planning.rows.choices import note_on
from robustbench_nas.planning.rows.searches import ResolvedSearch, checked_space, ops_left_out, search_spec
from robustbench_nas.planning.rows.trainings import TrainingPlanner
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.objects import label
from robustbench_nas.plugins.user_files import used_files
from robustbench_nas.searching.spaces.base import SearchSpace
from robustbench_nas.stages.inputs import open_given
from robustbench_nas.stages.kinds.choosing import CandidateSpec, ChosenSpec
from robustbench_nas.stages.kinds.epochs import EpochSpec
from robustbench_nas.stages.kinds.evaluating import EvaluateSpec, MeasureSpec
from robustbench_nas.stages.kinds.loading import LoadSpec
from robustbench_nas.stages.specs import DataRef, GivenModel, ModelStage, SearchedNetwork, Stage
from robustbench_nas.stages.traces import asked_for_by

PRETRAINED = "pretrained"
_CHOOSING_SEED = 0  # It is fixed, so that runs with other seeds make the same choice.


class RowPlanner:
    def __init__(
        self,
        plan: Plan,
        resolved: ResolvedBlock,
        data: Inputs,
        point: SweepPoint | None,
        swept: Sequence[Block],
    ) -> None:
        """`swept` has these rows' block at each point of their sweep."""
        self.point = point
        self.plan, self.resolved, self.block, self.data = plan, resolved, resolved.block, data
        self.dataset, candidates = data.dataset(resolved.dataset), candidates_of(resolved)
        compared = [settings for block in swept if candidates for settings in settings_tried(block)]
        planner = partial(TrainingPlanner, plan, inputs=data, info=self.dataset.info, compared=compared)
        self._trainings = TrainingPlanner(
            plan, resolved, data, self.dataset.info, [block.train for block in swept]
        )
        self._candidates = {name: (candidate, planner(candidate)) for name, candidate in candidates.items()}
        limit = self.block.test_images or (plan.budget.test_images if plan.budget else None)
        self.test = data.test_images(resolved.dataset, limit)
        if data.is_tested and self.test.fingerprint not in plan.test_sets:
            used = self.test.limit or len(self.dataset.load("test"))
            plan.test_sets[self.test.fingerprint] = describe_test_images(resolved.dataset, self.dataset, used)
        if isinstance(target := self.block.target, int) and target >= (classes := self.dataset.info.classes):
            raise InputError(f"There are {classes} classes, so a target is from 0 to {classes - 1}.")

    def rows(self) -> Iterator[Row]:
        resolved, seeds = self.resolved, self.block.seeds
        for name, given in resolved.given.items():
            key, first_defense = self._loaded(given, name), next(iter(resolved.defenses))
            runs = [self._judged(key, name, seed, self._source(None, first_defense, seed)) for seed in seeds]
            yield self._row(name, PRETRAINED, None, runs)
        for name, network in resolved.models.items():
            yield from self._trained_rows(name, dict.fromkeys(seeds, network), None)
        for name, strategy in resolved.strategies.items():
            found = {seed: self._searched(strategy, name, seed) for seed in seeds}
            yield from self._trained_rows(name, found, label(strategy.name))
        for defense in resolved.defenses if self.block.has_a_race else ():
            self._training_data("train", self.block.train.held_out)
            race = Race(self.plan, resolved, self.data, defense)
            tested, runs = str(winner := race.winner), []
            for seed in seeds:
                runs.append(self._judged(race.chosen(seed, self._where(tested, seed)), tested, seed, None))
            row = self._row(winner.name, defense, None, runs)
            yield row.model_copy(update={"defense": winner.defense_name + row.defense.removeprefix(defense)})

    def _trained_rows(
        self, name: str, networks: Mapping[int, SearchedNetwork | Architecture], strategy: str | None
    ) -> Iterator[Row]:
        for defense, epoch in product(
            self.resolved.defenses, dict.fromkeys(self.block.judge_epochs or [None])
        ):
            runs = [self._trained(network, name, defense, seed, epoch) for seed, network in networks.items()]
            row = self._row(name, f"{defense} (tuned)" if self._candidates else defense, strategy, runs)
            yield row.model_copy(update={"defense": f"{row.defense} ({epoch} epoch)"}) if epoch else row

    def _row(self, name: str, defense: str, strategy: str | None, runs: Sequence[SeedRun]) -> Row:
        trained_apart = (
            self.block.test_eps is not None
            and not self.block.is_given
            and is_adversarial(create("defenses", self.resolved.defenses[defense]))
        )
        trained_at = f"{self.resolved.threat.norm} " * bool(self.block.test_norm) + f"{self.block.eps:g}"
        return Row(
            network=self.block.label or name,
            defense=f"{defense} (trained at {trained_at})" if trained_apart else defense,
            strategy=strategy,
            dataset=self.dataset.info.name,
            test_set=self.test.fingerprint,
            threat=self.resolved.test_threat.without_paths(),
            training_eps=None if self.resolved.test_threat == self.resolved.threat else self.block.eps,
            sweep=self.point,
            transfer_source=label(self.block.transfer_from) if self.block.has_black_box else None,
            per_class=self.block.per_class,
            runs=tuple(runs),
        )

    def _training_data(self, section: str, held_out: int | None) -> DataRef:
        reference, images = self.data.training_images(self.resolved.dataset)
        if 2 * (held_out or 2) > len(images):
            raise InputError(
                f"{section}.held_out must be at most half of the {len(images):,} training images."
            )
        return reference

    @cached_property
    def _search(self) -> tuple[ResolvedSearch, SearchSpace]:
        assert self.resolved.search is not None
        return self.resolved.search, checked_space(self.resolved.search, self.dataset.info)

    def _searched(self, strategy: Component, name: str, seed: int) -> SearchedNetwork:
        search, space = self._search
        seed //= self.block.seeds_per_search
        plain = partial(
            search_spec,
            block=self.block,
            strategy=strategy,
            kind=space.kind,
            data=self._training_data("search", self.block.search.held_out),
            traits=self.data.traits(self.resolved.dataset),
            threat=self.resolved.threat,
            seed=seed,
        )
        budget = self.plan.budget
        spec, chosen = within_budget(budget, search, plain) if budget and budget.seconds else plain(search)
        named = {"space": self.block.search.space, "scorer": label(spec.settings.scorer_name)}
        self.plan.advice |= dict.fromkeys(ops_left_out(spec))
        note = note_on(spec.threat, spec.defense, named | chosen)
        key = self.plan.add(spec, f"search {self._where(self.block.label or name, seed)}", note)
        return SearchedNetwork(search=key, size=self.block.network.for_kind(space.kind))

    def _train(
        self, network: SearchedNetwork | Architecture, defense: Component, seed: int, title: str
    ) -> str:
        data = self._training_data("train", self.block.train.held_out)
        spec, note = self._trainings.spec(network, defense, data, seed)
        return self._spread(self.plan.add(spec, f"train {title}", note))

    def _spread(self, key: str, *, is_training: bool = True) -> str:
        """Note how many processes the training `key` has, and whether a time budget sets its length."""
        if self.plan.budget and self._trainings.is_open:
            self.plan.budget.open_stages.add(key)
        if self.block.processes > 1 and is_training:
            self.plan.processes[key] = self.block.processes
        return key

    def _own_model(
        self, network: SearchedNetwork | Architecture, name: str, defense: str, seed: int, title: str
    ) -> str:
        """The training of the row's network, with the best of the candidates if it has any."""
        if not self._candidates:
            return self._train(network, self.resolved.defenses[defense], seed, title)
        data, searched = self._training_data("train", self.block.train.held_out), None
        if isinstance(network, SearchedNetwork):
            searched = self._searched(self.resolved.strategies[name], name, _CHOOSING_SEED)
        keys, trainings, tested = [], [], f"{self.block.label or name} + {defense}"
        for settings, (candidate, planner) in self._candidates.items():
            tried = searched or candidate.models[name]
            training, note = planner.spec(tried, candidate.defenses[defense], data, _CHOOSING_SEED)
            spec = CandidateSpec(
                data=data, threads=training.threads, training=training, attack=resolve("attacks", "cascade")
            )
            stage = self.plan.add(spec, f"try {self._where(f'{tested} ({settings})', _CHOOSING_SEED)}", note)
            keys.append(self._spread(stage))
            trainings.append(
                planner.spec(network if searched else tried, candidate.defenses[defense], data, seed)[0]
            )
        chosen = ChosenSpec(
            data=data,
            threads=self.block.threads,
            labels=labels_of(self.block, dict(zip(self._candidates, trainings, strict=True))),
            candidates=tuple(keys),
            trainings=tuple(trainings),
        )
        key = self._spread(self.plan.add(chosen, f"choose {title}"), is_training=False)
        for training in trainings:
            self._spread(asked_for_by(self.plan.specs[key], training).key)
        return key

    def _trained(
        self,
        network: SearchedNetwork | Architecture,
        name: str,
        defense: str,
        seed: int,
        epoch: Literal["best", "last"] | None,
    ) -> SeedRun:
        tested = f"{self.block.label or name} + {defense}"
        model = own = self._own_model(network, name, defense, seed, self._where(tested, seed))
        if epoch and not (training := self._stage(model)).keeps(epoch):
            tested, data = f"{tested} ({epoch} epoch)", training.data
            spec = EpochSpec(data=data, threads=self.block.threads, training=model, epoch=epoch)
            model = self.plan.add(spec, f"take {self._where(tested, seed)}")
        attackers = {
            column: self._train(network, teacher, seed, self._where(f"{name} for {column}", seed))
            if teacher
            else own
            for column, teacher in self.resolved.attackers.items()
        }
        search = network.search if isinstance(network, SearchedNetwork) else None
        return self._judged(
            model, tested, seed, self._source(network, defense, seed, name), search, attackers
        )

    def _source(
        self, network: SearchedNetwork | Architecture | None, defense: str, seed: int, name: str = ""
    ) -> str | None:
        """The independently trained model on which black-box examples are made."""
        if not self.block.has_black_box:
            return None
        named = self.resolved.source
        source = named or network
        assert source is not None
        shown = label(self.block.transfer_from) if named else f"a copy of {self.block.label or name}"
        title = self._where(f"{shown} + {defense}", seed)
        if not named:
            return self._own_model(source, name, defense, derive_seed(seed, "source"), title)
        return self._train(source, self.resolved.defenses[defense], derive_seed(seed, "source"), title)

    def _judged(
        self,
        model: str,
        tested: str,
        seed: int,
        source: str | None,
        search: str | None = None,
        attackers: dict[AttackColumn, str] | None = None,
    ) -> SeedRun:
        block, threat = self.block, self.resolved.test_threat
        common: dict[str, Any] = {"data": self.test, "threads": block.threads, "model": model, "seed": seed}
        common["batch_size"] = block.test_batch_size
        attacking = common | {"see_through": self._see_through(model), "stand_in": self._stand_in}
        attacking["averaged_passes"] = block.averaged_passes

        def add(title: object, spec: Stage) -> str:
            return self.plan.add(spec, f"{title} on {self._where(tested, seed)}")

        clean = add("clean", EvaluateSpec(**common, attack=None, threat=threat))
        attacks, counted, targeted, measurements = {}, {}, {}, {}
        for target, plain in product(dict.fromkeys([None, block.target]), self.resolved.attacks):
            column = plain._replace(target=target)
            spec = EvaluateSpec(
                **attacking,
                attack=self._attack(plain, model),
                source=source if plain.is_black_box else None,
                attacker=(attackers or {}).get(plain),
                threat=threat,
                target=target,
                # A black-box attack spends its passes on another model.
                counts_passes=block.compare_attacks and not plain.is_black_box and target is None,
                keeps_images=block.keep_images,
            )
            attacks[str(column)] = key = add(column, spec)
            if spec.counts_passes:
                counted[str(column)] = key
            if target is not None:
                targeted[str(column)] = str(plain)
        for name, plugin in self.resolved.measurements.items():
            files, keyed = (
                self.data.fingerprint(plugin, self.resolved.dataset),
                open_measurement(plugin).keyed(threat),
            )
            measurements[name] = add(
                name, MeasureSpec(**attacking, measurement=plugin, threat=keyed, fingerprint=files)
            )
        return SeedRun(
            seed=seed,
            search=search,
            model=model,
            clean=clean,
            attacks=attacks,
            counted=counted,
            targeted=targeted,
            measurements=measurements,
        )

    def _attack(self, column: AttackColumn, model: str) -> Component:
        """A learned attack that no training of the grid serves depends on the file of its attacker."""
        attack = self.resolved.attacks[column]
        if attack.name != LEARNED or column in self.resolved.attackers:
            return attack
        attack = outside_a_grid(attack, self._stage(model).weights_file)
        create("attacks", attack)
        return attack.model_copy(update={"uses": used_files([Path(attack.options["file"])])})

    @cached_property
    def _stand_in(self) -> str | None:
        given = self.resolved.stand_in
        return self._loaded(given, f"the stand-in {label(self.block.stand_in or '')}") if given else None

    def _loaded(self, given: GivenModel, name: str) -> str:
        model, fingerprint = open_given(given, self.dataset)
        spec = LoadSpec(data=self.test, threads=self.block.threads, path=given, fingerprint=fingerprint)
        return self.plan.add(spec, f"load {name}", opened=model)

    def _see_through(self, model: str) -> bool | None:
        is_users = self._stage(model).origin(self.plan.specs).is_users
        return None if self.block.see_through and not is_users else self.block.see_through

    def _stage(self, model: str) -> ModelStage:
        return cast(ModelStage, self.plan.specs[model])

    def _where(self, tested: str, seed: int) -> str:
        return ", ".join(map(str, filter(None, (tested, self.point, self.dataset.info.name, f"seed {seed}"))))
