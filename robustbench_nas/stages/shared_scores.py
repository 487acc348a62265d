"""What shared weights say of an audit's networks."""

from copy import deepcopy

from robustbench_nas.core.results import SharedScores
from robustbench_nas.core.values import derive_seed
from robustbench_nas.searching.scorers.shared_weights import SharedTraining
from robustbench_nas.searching.scorers.trained import SharedWeights
from robustbench_nas.searching.spaces.cells import CellSpace
from robustbench_nas.stages.inputs import open_data
from robustbench_nas.stages.judging import Context
from robustbench_nas.stages.searching import open_scorer
from robustbench_nas.stages.specs import ScoresSpec
from robustbench_nas.strategies.driver import start_strategy


def shared_scores_stage(spec: ScoresSpec, context: Context) -> SharedScores:
    """The weights are trained as by a random search. From there, each network has the search's last trial.

    So no network is favoured by coming late, as those of a real search are.
    """
    search, checkpoints, seed = spec.search, context.checkpoints, derive_seed(spec.search.seed, "search")
    info, images = open_data(spec.data, context.data_dir)
    space, scorer = CellSpace(search.settings), open_scorer(search.scorer)
    assert isinstance(scorer, SharedWeights)
    strategy = start_strategy(search.strategy, space.choices, search.settings.trials, seed)
    shared = SharedTraining(
        images,
        search.defense,
        search.threat,
        search.settings,
        info=info,
        objective=scorer.objective,
        trials=strategy.trials,
        seed=seed,
        device=context.device,
    )
    last, rewards = strategy.trials - 1, list[float]()
    if saved := checkpoints.restore():
        shared.trainer.load_state_dict(saved["trainer"])
    done = saved["done"] if saved else 0
    with shared.proven():
        checkpoints.leave_out_warm_up()
        for number in range(last):
            choice = strategy.ask()
            strategy.tell(choice, 0.0)
            if number >= done:
                shared.train(space.sampled(choice), number)
                if checkpoints.due():
                    checkpoints.save({"trainer": shared.trainer.state_dict(), "done": number + 1})
                context.progress((number + 1) / (last + len(spec.genotypes)))
        state = deepcopy(shared.trainer.state_dict())
        for genotype in spec.genotypes:
            shared.trainer.load_state_dict(deepcopy(state))  # An optimiser keeps the tensors that it loads.
            shared.train(genotype, last)
            rewards.append(shared.reward())
            context.progress((last + len(rewards)) / (last + len(spec.genotypes)))
    return SharedScores(rewards=tuple(rewards), warnings=shared.doubts(rewards))
