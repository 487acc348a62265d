"""A search: each trial trains one sampled network for an epoch and tells the strategy how it did."""

import logging
from collections.abc import Callable, Sequence
from statistics import median

import torch
from torch import nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.results import Caveat, SearchResult, Trial
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.data.splits import hold_out
from robustbench_nas.models.defended import defended
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.self_check import proven
from robustbench_nas.search.scorers.supernet import Supernet
from robustbench_nas.search.settings import SearchSettings
from robustbench_nas.search.size_cap import SizeCap
from robustbench_nas.search.spaces.cells import SearchSpace
from robustbench_nas.strategies.driver import CheckedStrategy, start_strategy
from robustbench_nas.training.batches import first_images
from robustbench_nas.training.checkpoints import Checkpoints
from robustbench_nas.training.held_out import HeldOutCheck
from robustbench_nas.training.trainer import Trainer

log = logging.getLogger("robustbench_nas")


def search(
    strategy_component: Component,
    images: Images,
    defense: Component,
    threat: ThreatModel,
    settings: SearchSettings,
    *,
    info: DataInfo,
    cap: SizeCap | None,
    seed: int,
    device: torch.device,
    checkpoints: Checkpoints,
    progress: Callable[[float], None],
) -> SearchResult:
    space = SearchSpace(settings)
    strategy = start_strategy(
        strategy_component, space.choices, settings.trials, derive_seed(seed, "strategy")
    )
    rest, held = hold_out(images, settings.held_out_images(len(images)), derive_seed(seed, "hold out"))
    with seeded_globals(derive_seed(seed, "supernet"), device):
        supernet = Supernet(info, settings)
    network = defended(supernet, defense, seed=seed)
    trainer = Trainer(
        network,
        rest,
        defense,
        threat,
        settings,
        epochs=strategy.trials,
        seed=seed,
        device=device,
        classes=info.classes,
    )
    check = HeldOutCheck(held, threat, batch_size=settings.batch_size, seed=seed, device=device)
    trials: list[Trial] = []
    if saved := checkpoints.restore():
        trainer.load_state_dict(saved["trainer"])
        trials = [Trial(**trial) for trial in saved["trials"]]
        _replay(strategy, strategy_component.name, trials)
        log.info("Resuming after trial %d.", len(trials))

    supernet.select_all()
    with proven(network, first_images(rest), device, training=True):
        for number in range(len(trials), strategy.trials):
            choice = strategy.ask()
            sampled = space.sampled(choice)
            supernet.select(sampled)
            loss = trainer.run_epoch(number)
            reward = _accuracy_mix(network, check, settings) * (cap.discount(sampled, info) if cap else 1)
            strategy.tell(choice, reward)
            trials.append(Trial(choice=choice, reward=reward))
            log.info("Trial %d of %d: loss %.4f, reward %.4f", number + 1, strategy.trials, loss, reward)
            if checkpoints.due():
                checkpoints.save(
                    {"trainer": trainer.state_dict(), "trials": [t.model_dump() for t in trials]}
                )
            progress((number + 1) / strategy.trials)

    genotype = space.final(strategy.recommend(), strategy.scores(), derive_seed(seed, "ties"))
    if cap:
        tried = [space.sampled(trial.choice) for trial in sorted(trials, key=lambda trial: -trial.reward)]
        genotype = cap.first_within([genotype, *tried], info)
    return SearchResult(
        genotype=genotype,
        ops=settings.ops,
        trials=tuple(trials),
        distinct_networks=len({trial.choice for trial in trials}),
        warnings=_uninformative(trials, check),
    )


def _accuracy_mix(network: nn.Module, check: HeldOutCheck, settings: SearchSettings) -> float:
    weight = settings.robust_weight
    clean = check.accuracy(network) if weight < 1 else 0.0
    robust = check.accuracy(network, pgd_steps=settings.check_steps) if weight > 0 else 0.0
    return min(1.0, (1 - weight) * clean + weight * robust)


def _replay(strategy: CheckedStrategy, name: str, trials: Sequence[Trial]) -> None:
    for trial in trials:
        if strategy.ask() != trial.choice:
            raise PluginError(
                f"The strategy {name!r} cannot resume: given the same seed and rewards, it chose differently."
            )
        strategy.tell(trial.choice, trial.reward)


def _uninformative(trials: Sequence[Trial], check: HeldOutCheck) -> tuple[Caveat, ...]:
    late = median(trial.reward for trial in trials[2 * len(trials) // 3 :])
    if not check.near_chance(late):
        return ()
    message = (
        f"Rewards stayed near chance (median {late:.1%} in the last third of trials), so the network found "
        "is no better than a random one. Train each trial on more images, or raise search.eps_warmup."
    )
    return (Caveat(code="search-near-chance", message=message),)
