"""Cutting an evaluation that would keep one worker busy long after the others into shards for all of them."""

from collections.abc import Mapping
from pathlib import Path

from robustbench_nas.core.manifest import PlannedStage
from robustbench_nas.planning.stage_graph import Plan
from robustbench_nas.stages.evaluating import shards_of
from robustbench_nas.stages.inputs import open_data
from robustbench_nas.stages.specs import EvaluateSpec

SHORTEST_SECONDS = 30


def with_shards(
    plan: Plan, costs: Mapping[str, float], workers: int, data_dir: Path | None
) -> tuple[Plan, dict[str, float]]:
    """The stages to run, and their costs. A shard is no part of any table, and changes no result."""
    spread, costs = Plan(run=plan.run, processes=plan.processes), dict(costs)
    large = max(SHORTEST_SECONDS, sum(costs.values()) / workers / 2)
    for stage in plan.stages:
        spec, shards = plan.specs[stage.key], []
        is_begun = plan.run and plan.run.stage(stage.key).checkpoint_file.exists()
        was_spread = plan.run and stage.key in costs and plan.run.stage(stage.key).trials_file.exists()
        if isinstance(spec, EvaluateSpec) and (
            was_spread or (workers > 1 and costs.get(stage.key, 0) > large and not is_begun)
        ):
            found = shards_of(spec, open_data(spec.data, data_dir)[1])
            shards = [
                spread.add(shard, f"shard {number} of {stage.label}") for number, shard in enumerate(found, 1)
            ]
        if shards:
            costs |= dict.fromkeys(shards, costs[stage.key] / len(shards)) | {stage.key: 0.0}
        spread.specs[stage.key] = spec
        spread.stages.append(
            PlannedStage(key=stage.key, label=stage.label, parents=(*stage.parents, *shards))
        )
    return spread, costs
