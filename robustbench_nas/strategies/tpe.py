"""Optuna's tree-structured Parzen estimator."""

from collections.abc import Sequence

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.values import Count, derive_seed
from robustbench_nas.strategies.best_seen import BestSeen
from robustbench_nas.strategies.protocol import Choice


class TPE(BestSeen):
    """Optuna's TPE sampler with its own defaults. It needs the `optuna` extra."""

    def __init__(self, choices: Sequence[int], budget: int | None, seed: int, *, repeats: Count = 3) -> None:
        try:
            import optuna
        except ImportError:
            raise InputError(
                "The strategy 'tpe' needs Optuna: pip install 'robustbench-nas[optuna]'."
            ) from None
        super().__init__(choices, budget, repeats)
        self._space: dict[str, optuna.distributions.BaseDistribution] = {
            str(decision): optuna.distributions.CategoricalDistribution(range(options))
            for decision, options in enumerate(choices)
        }
        sampler = optuna.samplers.TPESampler(seed=derive_seed(seed, "tpe") % 2**32)
        # Optuna announces every new study.
        verbosity = optuna.logging.get_verbosity()
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self._study = optuna.create_study(direction="maximize", sampler=sampler)
        optuna.logging.set_verbosity(verbosity)

    def ask(self) -> Choice:
        self._trial = self._study.ask(self._space)
        sampled = self._trial.params
        return tuple(sampled[name] for name in self._space)

    def tell(self, choice: Choice, reward: float) -> None:
        super().tell(choice, reward)
        self._study.tell(self._trial, reward)
