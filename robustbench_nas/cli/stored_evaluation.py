"""An evaluation as a grid, so that it is stored, resumes, and runs on several workers."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from robustbench_nas.api.runs import Run, plan_grid
from robustbench_nas.cli.options import stderr
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import EVALUATIONS, Row
from robustbench_nas.core.results import Outcome
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.evaluation.attacker_files import LEARNED
from robustbench_nas.evaluation.result import Evaluation, class_accuracies, summarise
from robustbench_nas.evaluation.targets import TARGETED
from robustbench_nas.execution.options import Execution
from robustbench_nas.grids.grid import settle_grid
from robustbench_nas.stages.inputs import open_data


@dataclass(frozen=True)
class Checkpoint:
    model: str
    weights: str | None
    label: str


def checkpoints(models: Sequence[str], weights: Sequence[Path], labels: Sequence[str]) -> list[Checkpoint]:
    """One model with each file of weights, or models and files in pairs."""
    if len(models) > 1 and len(weights) not in (0, len(models)):
        raise InputError(f"Give --weights once for each of the {len(models)} models, or give one model.")
    count = max(len(models), len(weights))
    files: list[str | None] = [str(file) for file in weights] or [None] * count
    pairs = list(zip([*models] * (count // len(models)), files, strict=True))
    names = [*labels] or [f"{model} ({file})" if file else model for model, file in pairs]
    if len(set(names)) != count or len(names) != count:
        raise InputError(f"Give each of the {count} models once and, if any has a --label, another to each.")
    return [Checkpoint(model, file, name) for (model, file), name in zip(pairs, names, strict=True)]


def run_evaluation(
    judged: Sequence[Checkpoint],
    threats: Sequence[ThreatModel],
    keys: dict[str, Any],
    *,
    seed: int,
    out: Path,
    execution: Execution,
) -> tuple[Run, bool]:
    """`keys` are those of a grid that all rows share. Returns the run, and whether every stage is done."""
    if any(attack.partition(":")[0] == LEARNED for attack in keys["attacks"]):
        raise InputError(f"The attack {LEARNED!r} runs on one model at one eps, and is not stored.")
    rows = {
        f"{number}": _present(models=[one.model], weights=one.weights, label=one.label, **threat.model_dump())
        for number, (threat, one) in enumerate(product(threats, judged), start=1)
    }
    table = {"title": "Accuracy under each attack", "show_cost": False, "rows": rows}
    shared = _present(**keys, pretrained=True, ranking_attack="", per_class=True, threads=execution.threads)
    grid = settle_grid(shared | {"tables": {"evaluation": table}}, Path(EVALUATIONS), None, (), [seed])
    run = plan_grid(grid, (), out, execution)
    run.estimate(stderr())
    return run, not run.start(shlex.join(["rbnas", *sys.argv[1:]]), stderr()).failed


def stored_result(run: Run, row: Row) -> Evaluation:
    """As the evaluation in one process gives it."""
    (stages,) = row.runs

    def outcome(name: str, key: str) -> Outcome:
        record = run.folder.stage(key).record()
        if record is None or not isinstance(record.result, Outcome):
            raise InputError(f"The result of {key} is gone. Run the command again.")
        is_targeted = record.result.attack.endswith(TARGETED)
        name = name.rpartition(" (")[0] + TARGETED if is_targeted else name
        return record.result.model_copy(update={"attack": name})

    found = [outcome(name, key) for name, key in stages.attacks.items()]
    targeted = {one.attack.removesuffix(TARGETED): one for one in found if one.attack.endswith(TARGETED)}
    untargeted = [one for one in found if not one.attack.endswith(TARGETED)]
    result = summarise(outcome("clean", stages.clean), [untargeted], targeted)
    _, images = open_data(run.plan.specs[stages.clean].data, run.execution.data_dir)
    return replace(result, per_class=class_accuracies(result.robust, images.labels))


def _present(**keys: Any) -> dict[str, Any]:
    return {key: value for key, value in keys.items() if value is not None}
