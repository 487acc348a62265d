"""Cutting an evaluation that would keep one worker busy long after the others into shares for all of them."""

from collections.abc import Mapping
from pathlib import Path

from robustbench_nas.core.manifest import PlannedStage
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.stages.inputs import open_data
from robustbench_nas.stages.judging import shares_of
from robustbench_nas.stages.specs import EvaluateSpec

SHORTEST_SECONDS = 30


def with_shares(
    plan: Plan, costs: Mapping[str, float], workers: int, data_dir: Path | None
) -> tuple[Plan, dict[str, float]]:
    """The stages to run, and their costs. A share is no part of any table, and changes no result."""
    spread, costs = Plan(run=plan.run, processes=plan.processes), dict(costs)
    large = max(SHORTEST_SECONDS, sum(costs.values()) / workers / 2)
    for stage in plan.stages:
        spec, shares = plan.specs[stage.key], []
        is_begun = plan.run and plan.run.stage(stage.key).checkpoint_file.exists()
        was_spread = plan.run and stage.key in costs and plan.run.stage(stage.key).trials_file.exists()
        if isinstance(spec, EvaluateSpec) and (
            was_spread or (workers > 1 and costs.get(stage.key, 0) > large and not is_begun)
        ):
            found = shares_of(spec, open_data(spec.data, data_dir)[1])
            shares = [
                spread.add(share, f"share {number} of {stage.label}") for number, share in enumerate(found, 1)
            ]
        if shares:
            costs |= dict.fromkeys(shares, costs[stage.key] / len(shares)) | {stage.key: 0.0}
        spread.specs[stage.key] = spec
        spread.stages.append(
            PlannedStage(key=stage.key, label=stage.label, parents=(*stage.parents, *shares))
        )
    return spread, costs
