"""Cutting an evaluation that would keep one worker busy long after the others into shards for all of them."""

from collections.abc import Mapping
from pathlib import Path

from robustbench_nas.core.manifest import PlannedStage
from robustbench_nas.planning.stage_graph import Plan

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
        if was_spread or (workers > 1 and costs.get(stage.key, 0) > large and not is_begun):
            found = enumerate(spec.shards(data_dir), start=1)
            shards = [spread.add(shard, f"shard {number} of {stage.label}") for number, shard in found]
        if shards:
            spread.shards[stage.key] = shards
            costs |= dict.fromkeys(shards, costs[stage.key] / len(shards)) | {stage.key: 0.0}
        spread.specs[stage.key] = spec
        spread.stages.append(
            PlannedStage(key=stage.key, label=stage.label, parents=(*stage.parents, *shards))
        )
    return spread, costs
