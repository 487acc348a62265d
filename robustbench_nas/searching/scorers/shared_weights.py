"""Judging networks of the paper's cells by training them, an epoch each, in one weight-sharing network."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from statistics import median

import torch

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import AnyGenotype, Genotype
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.models.defended import with_wrapper
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.self_check import proven
from robustbench_nas.searching.loop import TrialScorer
from robustbench_nas.searching.scorers.protocol import Objective, reward_of
from robustbench_nas.searching.scorers.supernet import Supernet
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.spaces.cells import CellSpace
from robustbench_nas.strategies.driver import CheckedStrategy
from robustbench_nas.strategies.protocol import Choice
from robustbench_nas.training.loop.batches import first_images
from robustbench_nas.training.loop.examples import Examples
from robustbench_nas.training.trainer import Trainer

_ABOVE_A_GUESS = 1.02


class SharedTraining(TrialScorer):
    space: CellSpace
    pays_nothing_for_divergence = False  # It raises, since every later trial would share those weights.

    def __init__(
        self,
        examples: Examples,
        defense: Component,
        threat: ThreatModel,
        settings: SearchSettings,
        *,
        info: DataInfo,
        objective: Objective | float | None,
        trials: int,
        seed: int,
        device: torch.device,
    ) -> None:
        super().__init__(CellSpace(settings), seed)
        self.done = 0
        """How many trials it has trained."""
        self.info, self._settings, self._objective = info, settings, objective
        held_out = settings.held_out_images(len(examples.ids))
        self._rest, held = examples.hold_out(held_out, derive_seed(seed, "hold out"))
        with seeded_globals(derive_seed(seed, "supernet"), device):
            self._supernet = Supernet(info, settings)
        model, wrapper = with_wrapper(self._supernet, defense, seed=seed)
        self.trainer = Trainer(
            model,
            self._rest,
            defense,
            threat,
            settings,
            epochs=trials,
            seed=seed,
            device=device,
            classes=info.classes,
            wrapper=wrapper,
        )
        self._check = self.trainer.check_on(held, balanced=settings.balance)

    @contextmanager
    def proven(self) -> Iterator[None]:
        """Check the device on every op that any trial can run."""
        self._supernet.select_all()
        with proven(self.trainer.model, first_images(self._rest.images), self.trainer.device, training=True):
            yield

    def network(self, choice: Choice) -> Genotype:
        return self.space.sampled(choice)

    def recommended(self, strategy: CheckedStrategy) -> Genotype:
        return self.space.final(strategy.recommend(), strategy.scores(), derive_seed(self.seed, "ties"))

    def train(self, genotype: AnyGenotype) -> None:
        assert isinstance(genotype, Genotype)
        self._supernet.select(genotype)
        self.trainer.run_epoch(self.done)
        self.done += 1

    def reward(self, genotype: AnyGenotype, rung: int = 0) -> float:
        self.train(genotype)
        network, steps, weight = self.trainer.model, self._settings.check_steps, self._objective or 0.0
        if isinstance(weight, str):
            return reward_of(self._check.measures(network, pgd_steps=steps), weight)
        clean = self._check.answers(network).accuracy if weight < 1 else 0.0
        robust = self._check.accuracy(network, pgd_steps=steps) if weight > 0 else 0.0
        return min(1.0, (1 - weight) * clean + weight * robust)

    def doubts(self, rewards: Sequence[float], networks: int = 0) -> tuple[ResultWarning, ...]:
        late = median(rewards[2 * len(rewards) // 3 :])
        is_loss = self._objective == "loss"
        if not (late < _ABOVE_A_GUESS / self.info.classes if is_loss else self._check.near_chance(late)):
            return ()
        message = (
            f"Rewards stayed near chance (median {late:.1%} in the last third of trials), so the network "
            "found is no better than a random one. Train each trial on more images, or raise "
            "search.eps_warmup."
        )
        return (Code.SEARCH_NEAR_CHANCE(message),)
