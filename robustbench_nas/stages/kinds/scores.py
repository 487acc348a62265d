"""The stage in which shared weights score the networks of an audit."""

from copy import deepcopy
from typing import Literal

from robustbench_nas.core.genotype import Genotype
from robustbench_nas.core.results import SharedScores
from robustbench_nas.core.values import derive_seed
from robustbench_nas.searching.spaces.cells import CellSpace
from robustbench_nas.stages.context import Computed, Context
from robustbench_nas.stages.kinds.searching import SearchSpec
from robustbench_nas.stages.shared_weights import shared_trials
from robustbench_nas.stages.specs import Planned, Stage
from robustbench_nas.stages.work import Passes
from robustbench_nas.strategies.driver import start_strategy


class ScoresSpec(Stage):
    """The rewards that the shared weights of a search like `search` would give to these networks."""

    kind: Literal["scores"] = "scores"
    search: SearchSpec
    genotypes: tuple[Genotype, ...]

    def run(self, context: Context) -> Computed:
        """Trains the weights as a random search would. From there, each network has the last trial.

        So no network is favoured by coming late, as those of a real search are.
        """
        search, seed, rewards = self.search, derive_seed(self.search.seed, "search"), []
        strategy = start_strategy(
            search.strategy, CellSpace(search.settings).choices, search.settings.trials, seed
        )
        with shared_trials(search, strategy.trials, context) as (shared, _):
            for number in range(strategy.trials - 1):
                strategy.tell(choice := strategy.ask(), 0.0)
                if number >= shared.done:
                    shared.train(shared.network(choice))
                    shared.after_trial([])
            state = deepcopy(shared.trainer.state_dict())
            for genotype in self.genotypes:
                shared.trainer.load_state_dict(deepcopy(state))  # An optimiser keeps what it loads.
                shared.done = strategy.trials - 1
                rewards.append(shared.reward(genotype))
        return Computed(SharedScores(rewards=tuple(rewards), warnings=shared.doubts(rewards)))

    def cost(self, planned: Planned) -> list[Passes]:
        return self.search.cost(planned, more_trials=len(self.genotypes))

    def trust(self) -> None:
        self.search.trust()
