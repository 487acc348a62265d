"""A search with shared weights: each trial trains one network for an epoch, and earns a reward."""

import logging
from collections.abc import Callable

import torch

from robustbench_nas.core.component import Component
from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.genotype import AnyGenotype
from robustbench_nas.core.results import SearchResult, Trial
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.data.images import Images
from robustbench_nas.searching.scorers.protocol import Objective
from robustbench_nas.searching.scorers.shared_weights import SharedTraining
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.searching.size_cap import SizeCap
from robustbench_nas.searching.spaces.cells import CellSpace
from robustbench_nas.strategies.driver import replay, start_strategy
from robustbench_nas.training.checkpoints import Checkpoints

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
    objective: Objective | None = None,
) -> SearchResult:
    space = CellSpace(settings)
    strategy = start_strategy(
        strategy_component, space.choices, settings.trials, derive_seed(seed, "strategy")
    )
    shared = SharedTraining(
        images,
        defense,
        threat,
        settings,
        info=info,
        objective=objective,
        trials=strategy.trials,
        seed=seed,
        device=device,
    )
    trials: list[Trial] = []
    if saved := checkpoints.restore():
        shared.trainer.load_state_dict(saved["trainer"])
        trials = [Trial(**trial) for trial in saved["trials"]]
        replay(strategy, trials)
        log.info("Resuming after trial %d.", len(trials))

    with shared.proven():
        checkpoints.leave_out_warm_up()
        for number in range(len(trials), strategy.trials):
            choice = strategy.ask()
            sampled = space.sampled(choice)
            loss = shared.train(sampled, number)
            reward = shared.reward() * (cap.discount(sampled, info) if cap else 1)
            strategy.tell(choice, reward)
            trials.append(Trial(choice=choice, reward=reward))
            log.info("Trial %d of %d: loss %.4f, reward %.4f", number + 1, strategy.trials, loss, reward)
            if checkpoints.due():
                checkpoints.save(
                    {"trainer": shared.trainer.state_dict(), "trials": [t.model_dump() for t in trials]}
                )
            progress((number + 1) / strategy.trials)

    genotype: AnyGenotype = space.final(strategy.recommend(), strategy.scores(), derive_seed(seed, "ties"))
    if cap:
        tried = [space.sampled(trial.choice) for trial in sorted(trials, key=lambda trial: -trial.reward)]
        genotype = cap.first_within([genotype, *tried], info)
    return SearchResult(
        genotype=genotype,
        ops=settings.ops,
        trials=tuple(trials),
        distinct_networks=len({trial.choice for trial in trials}),
        warnings=shared.doubts([trial.reward for trial in trials]),
    )
