"""What a search's trials say of each option, whichever strategy chose them."""

from collections.abc import Sequence

import numpy as np

from robustbench_nas.core.results import Effect, Trial
from robustbench_nas.strategies.reward_model import RewardModel
from robustbench_nas.strategies.surrogate import MAX_OPTIONS_IN_ALL, MAX_TRIALS, one_thread

_FEWEST_TRIALS, _FITTING_STEPS = 4, 20


def estimate_effects(
    names: Sequence[tuple[str, Sequence[str]]], trials: Sequence[Trial]
) -> tuple[Effect, ...]:
    """Lists the options' effects, each decision's best first. An op's effect is a mean over the edges."""
    trials, choices = trials[-MAX_TRIALS:], [len(options) for _, options in names]
    rewards = [trial.reward for trial in trials]
    if (
        len(trials) < _FEWEST_TRIALS
        or len(set(rewards)) == 1
        or not len(choices) < sum(choices) <= MAX_OPTIONS_IN_ALL
    ):
        return ()
    every = [(decision, option, len(options)) for decision, options in names for option in options]
    distinct = list(dict.fromkeys((decision, option) for decision, option, count in every if count > 1))
    mixtures = np.array(
        [[(decision, option) == one for decision, option, _ in every] for one in distinct], float
    )
    with one_thread():
        model = RewardModel(choices, len(trials))
        model.observe_all([trial.choice for trial in trials], rewards, _FITTING_STEPS)
        means, deviations = np.std(rewards) * np.array(
            model.pooled_effects(mixtures / mixtures.sum(1, keepdims=True))
        )
    effects = [
        Effect(decision=decision, option=option, mean=mean, sd=sd)
        for (decision, option), mean, sd in zip(distinct, means, deviations, strict=True)
    ]
    order = list(dict.fromkeys(decision for decision, _ in distinct))
    return tuple(sorted(effects, key=lambda effect: (order.index(effect.decision), -effect.mean)))
