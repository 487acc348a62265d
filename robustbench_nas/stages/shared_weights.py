"""Shared weights in a stage: for a search's trials, and for an audit's networks."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from robustbench_nas.core.genotype import AnyGenotype
from robustbench_nas.core.results import Trial
from robustbench_nas.core.values import derive_seed
from robustbench_nas.searching.scorers.shared_weights import SharedTraining
from robustbench_nas.stages.context import Context
from robustbench_nas.stages.training_files import open_examples

if TYPE_CHECKING:
    from robustbench_nas.stages.kinds.searching import SearchSpec

log = logging.getLogger("robustbench_nas")


class _Saving(SharedTraining):
    spec: "SearchSpec"
    context: Context

    def reward(self, genotype: AnyGenotype, rung: int = 0) -> float:
        cap = self.spec.cap
        return super().reward(genotype) * (cap.discount(genotype, self.info) if cap else 1)

    def after_trial(self, trials: Sequence[Trial]) -> None:
        checkpoints = self.context.checkpoints
        if trials:
            log.info("Trial %d of %d: reward %.4f", self.done, self.trainer.epochs, trials[-1].reward)
        if checkpoints.due():
            told = [trial.model_dump() for trial in trials]
            checkpoints.save({"trainer": self.trainer.state_dict(), "done": self.done, "trials": told})
        self.context.progress(self.done / self.trainer.epochs)


@contextmanager
def shared_trials(
    spec: "SearchSpec", trials: int, context: Context
) -> Iterator[tuple[SharedTraining, dict[str, Any]]]:
    """The weights as far as they were trained, and the checkpoint that says so."""
    info, examples = open_examples(spec.data, context.data_dir)
    shared = _Saving(
        examples,
        spec.defense,
        spec.threat,
        spec.settings,
        info=info,
        objective=spec.scorer.options["objective"] if spec.scorer else None,
        trials=trials,
        seed=derive_seed(spec.seed, "search"),
        device=context.device,
    )
    shared.spec, shared.context = spec, context
    if saved := context.checkpoints.restore() or {}:
        shared.trainer.load_state_dict(saved["trainer"])
        shared.done = saved["done"]
        log.info("Resuming after trial %d.", shared.done)
    with shared.proven():
        context.checkpoints.leave_out_warm_up()
        yield shared, saved
