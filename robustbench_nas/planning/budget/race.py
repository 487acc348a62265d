"""Choosing a network and a defense for rows that name no network, by short trainings of equal time."""

import math
from dataclasses import replace
from typing import NamedTuple, cast

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.results import ModelResult
from robustbench_nas.models.building import Architecture
from robustbench_nas.planning.budget.families import FAMILIES, Family, best_size
from robustbench_nas.planning.resolving.inputs import Inputs
from robustbench_nas.planning.resolving.names import ResolvedBlock
from robustbench_nas.planning.resolving.plugins import resolve_defense
from robustbench_nas.planning.rows.trainings import TrainingPlanner
from robustbench_nas.planning.stage_graph import Note, Plan
from robustbench_nas.plugins.components import resolve
from robustbench_nas.stages.kinds.choosing import CandidateSpec, ChosenSpec
from robustbench_nas.stages.kinds.training import TrainSpec
from robustbench_nas.stages.specs import DataRef
from robustbench_nas.training.choosing.defaults import Keys

_DEFENSES: tuple[str, ...] = ("fgsm-rs:gce=0.4", "pgd:steps=2")
_DEFENSES_BEYOND_NORMS = ("pgd:steps=3", "pgd:steps=7")
_JUDGE = "cascade:effort=0.2"
_JUDGING_FRACTION = 0.15
_JUDGED_IMAGES, _WATCHED_IMAGES = 500, 128
_REFERENCE_SIZE = 5e6 / 32**2  # This is in multiply-adds for each pixel.
_MOST_THREADS = 4
_FINALISTS, _LONGER = 2, 3
_MANY_EPOCHS = 25  # From here on, weight perturbation is a better use of the time than further epochs.


class Entrant(NamedTuple):
    family: Family
    name: str
    network: Architecture
    defense_name: str
    defense: Component
    seconds: float
    is_finalist: bool = False

    def __str__(self) -> str:
        return f"{self.name} + {self.defense_name}" + f", {_LONGER} times as long" * self.is_finalist


class Race:
    """First the networks race, and then the defenses, on the leader. No test image is read.

    With `search.trials`, so many of the leader's neighbours follow, and the best meets it in a longer final.
    """

    def __init__(self, plan: Plan, resolved: ResolvedBlock, inputs: Inputs, defense: str) -> None:
        assert plan.budget is not None
        self._plan, self._budget, self._resolved, self._inputs = plan, plan.budget, resolved, inputs
        self._info: DataInfo = inputs.dataset(resolved.dataset).info
        self._data: DataRef = inputs.training_images(resolved.dataset)[0]
        self._images, self._seeds = inputs.traits(resolved.dataset).images, resolved.block.seeds
        block, names = resolved.block, _DEFENSES if resolved.threat.kind.order else _DEFENSES_BEYOND_NORMS
        names = ("gaussian",) if block.sigma else names
        self._defenses = (
            {defense: resolved.defenses[defense]}
            if "defenses" in block.model_fields_set
            else {name: resolve_defense(block, resolved.folder, name) for name in names}
        )
        self._entrants: dict[str, Entrant] = {}
        """By the keys of their stages."""
        self.winner = self._run()

    def chosen(self, seed: int, title: str) -> str:
        """Adds the stage that trains the winner with the time that is left, and returns its key.

        If that time holds no more images than its trial saw, the trial's own model is the better one.
        """
        ranked = sorted(self._entrants.items(), key=lambda pair: pair[1] != self.winner)
        keys: Keys = {"held_out": min(_WATCHED_IMAGES, max(2, self._images // 20))}
        network, defense = self.winner.network, self.winner.defense
        planner = self._planner(keys, self._threads, is_trial=False)
        training, note = planner.spec(network, defense, self._data, seed)
        trial, its_note = self._trial(self.winner, seed)
        if planner.is_open and not self._budget.is_draft and self._seen(training) <= self._seen(trial):
            training, note = trial, its_note
        elif self._regularises and training.settings.epochs >= _MANY_EPOCHS:
            side = min(self._info.height, self._info.width)
            keys |= {"awp": 0.01, "awp_from": 0.2, "pad": side // 16, "pad_mode": "reflect"}
            planner = self._planner(keys, self._threads, is_trial=False)
            training, note = planner.spec(network, defense, self._data, seed)
        spec = ChosenSpec(
            data=self._data,
            threads=training.threads,
            labels=tuple(str(entrant) for _, entrant in ranked),
            candidates=tuple(key for key, _ in ranked),
            trainings=(training,) * len(ranked),
        )
        key = self._plan.add(spec, title, note)
        if seed == self._seeds[0]:
            self._plan.winners[key] = not self._resolved.block.search.trials
        if planner.is_open:
            self._budget.open_stages.add(key)
        return key

    @property
    def _regularises(self) -> bool:
        """Short trials cannot show overfitting, so a rule decides. A user's defense may not allow AWP."""
        block = self._resolved.block
        return block.chooses and not ("defenses" in block.model_fields_set or block.sigma)

    @property
    def _threads(self) -> int:
        """Workers that would stand idle lend their cores."""
        budget, block = self._budget, self._resolved.block
        if "threads" in block.model_fields_set or budget.yardstick.device.type != "cpu":
            return block.threads
        idle = budget.workers // (len(self._seeds) * len(block.defenses))
        return budget.once("threads", lambda: min(max(1, idle), _MOST_THREADS))

    def _run(self) -> Entrant:
        budget, (first, *others) = self._budget, self._defenses.items()
        trials = min(self._resolved.block.search.trials or 0, len(FAMILIES[0].neighbours(0)))
        turns = sum(math.ceil(count / budget.workers) for count in (len(FAMILIES), len(others), trials))
        turns += bool(trials) * _LONGER * math.ceil(_FINALISTS / budget.workers)
        seconds = budget.once(
            f"race with {len(others)}, {trials}",
            lambda: min(budget.search_seconds / turns, budget.typical_seconds),
        )
        cap = budget.once(f"size for {self._data.fingerprint} {first[0]}", lambda: self._size(*first))

        def entered(family: Family, defense: tuple[str, Component]) -> Entrant:
            return Entrant(family, *family.sized(cap, self._info), *defense, seconds)

        self._round([entered(family, first) for family in FAMILIES])
        self._round([entered(self._leader.family, other) for other in others])
        if trials:
            raced = self._leader
            families = raced.family.neighbours(self._seeds[0])[:trials]
            found = self._round([entered(one, (raced.defense_name, raced.defense)) for one in families])
            self._round([one._replace(is_finalist=True) for one in (raced, found)])
        return self._leader

    @property
    def _leader(self) -> Entrant:
        return self._best_of(list(self._entrants))

    def _best_of(self, keys: list[str]) -> Entrant:
        """Until their results are known, it is the first."""
        return self._entrants[max(keys, key=lambda key: self._merit(key) or (-1, -1))]

    def _size(self, defense_name: str, defense: Component) -> float:
        size = _REFERENCE_SIZE * self._info.height * self._info.width
        reference = FAMILIES[0].sized(size, self._info)[1]
        spec = self._planner({"epochs": 1}, self._threads).spec(reference, defense, self._data, 0)[0]
        pace = self._budget.yardstick.seconds_an_image(spec)
        if math.isnan(pace):  # A broken defense fails its own stages.
            return size
        return best_size(size * self._budget.typical_seconds / pace, self._info, self._images)

    def _round(self, entrants: list[Entrant]) -> Entrant:
        """Adds their stages, and returns the best of them."""
        is_guess, added = any(key in self._budget.waits_for for key in self._entrants), []
        for entrant in entrants:
            training, attack = self._trial(entrant, self._seeds[0])[0], resolve("attacks", _JUDGE)
            spec = CandidateSpec(data=self._data, threads=training.threads, training=training, attack=attack)
            added.append(key := self._plan.add(spec, f"try {entrant}"))
            self._entrants.setdefault(key, entrant)
            if self._merit(key) is None and not is_guess:
                self._budget.waits_for[key] = None
        return self._best_of(added or list(self._entrants))

    def _trial(self, entrant: Entrant, seed: int) -> tuple[TrainSpec, Note]:
        keys = {"held_out": min(_JUDGED_IMAGES, max(2, self._images // 5)), "recover": False}
        seconds = (1 - _JUDGING_FRACTION) * (entrant.seconds * (_LONGER if entrant.is_finalist else 1))
        planner = self._planner(keys, self._resolved.block.threads)
        return planner.spec(entrant.network, entrant.defense, self._data, seed, seconds)

    def _seen(self, training: TrainSpec) -> int:
        return training.settings.epochs * (training.settings.epoch_images or self._images)

    def _merit(self, key: str) -> tuple[float, float] | None:
        assert self._plan.run is not None
        if (record := self._plan.run.stage(key).record()) is None:
            return None
        found = cast(ModelResult, record.result).validation
        assert found is not None
        return (-1, -1) if found.failure else (found.robust or 0, found.clean or 0)

    def _planner(self, keys: Keys, threads: int, *, is_trial: bool = True) -> TrainingPlanner:
        """The user's keys win over `keys`, but a trial takes no length from them."""
        block = self._resolved.block
        written = block.train.model_dump(exclude_unset=True, exclude={"epochs"} if is_trial else None)
        train = type(block.train)(**keys | written)
        own = replace(self._resolved, block=block.model_copy(update={"train": train, "threads": threads}))
        return TrainingPlanner(self._plan, own, self._inputs, self._info, (), in_grid=False)
