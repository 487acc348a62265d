"""Judging networks of the paper's cells by training them, an epoch each, in one weight-sharing network."""

from collections.abc import Iterator
from contextlib import contextmanager
from statistics import median

import torch

from robustbench_nas.core.caveats import Code
from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import Genotype
from robustbench_nas.core.results import Caveat
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import hold_out
from robustbench_nas.models.defended import with_wrapper
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.self_check import proven
from robustbench_nas.searching.scorers.protocol import Objective, reward_of
from robustbench_nas.searching.scorers.supernet import Supernet
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.training.batches import first_images
from robustbench_nas.training.held_out import HeldOutCheck
from robustbench_nas.training.trainer import Trainer

_ABOVE_A_GUESS = 1.02


class SharedTraining:
    def __init__(
        self,
        images: Images,
        defense: Component,
        threat: ThreatModel,
        settings: SearchSettings,
        *,
        info: DataInfo,
        objective: Objective | None,
        trials: int,
        seed: int,
        device: torch.device,
    ) -> None:
        self._settings, self._objective, self._classes = settings, objective, info.classes
        self._rest, held = hold_out(
            images, settings.held_out_images(len(images)), derive_seed(seed, "hold out")
        )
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
        self._check = HeldOutCheck(
            held, threat, batch_size=settings.batch_size, seed=seed, device=device, balanced=settings.balance
        )

    @contextmanager
    def proven(self) -> Iterator[None]:
        """Check the device on every op that any trial can run."""
        self._supernet.select_all()
        with proven(self.trainer.model, first_images(self._rest), self.trainer.device, training=True):
            yield

    def train(self, genotype: Genotype, number: int) -> float:
        """Run the trial `number`, counted from 0, and give its mean loss."""
        self._supernet.select(genotype)
        return self.trainer.run_epoch(number)

    def reward(self) -> float:
        """That of the network that was trained last."""
        network, steps, weight = self.trainer.model, self._settings.check_steps, self._settings.robust_weight
        if self._objective:
            return reward_of(self._check.measures(network, pgd_steps=steps), self._objective)
        clean = self._check.answers(network).accuracy if weight < 1 else 0.0
        robust = self._check.accuracy(network, pgd_steps=steps) if weight > 0 else 0.0
        return min(1.0, (1 - weight) * clean + weight * robust)

    def doubts(self, rewards: list[float]) -> tuple[Caveat, ...]:
        late = median(rewards[2 * len(rewards) // 3 :])
        is_loss = self._objective == "loss"
        if not (late < _ABOVE_A_GUESS / self._classes if is_loss else self._check.near_chance(late)):
            return ()
        message = (
            f"Rewards stayed near chance (median {late:.1%} in the last third of trials), so the network "
            "found is no better than a random one. Train each trial on more images, or raise "
            "search.eps_warmup."
        )
        return (Code.SEARCH_NEAR_CHANCE(message),)
