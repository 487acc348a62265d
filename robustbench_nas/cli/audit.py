"""rbnas audit-search."""

from dataclasses import asdict
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from robustbench_nas.cli.launch import Launch, command_line
from robustbench_nas.cli.options import Cluster, Json, Machine, Out, Seed, stdout, tell
from robustbench_nas.cli.single_stage import Training
from robustbench_nas.store.samples import FEWEST_NETWORKS, MOST_NETWORKS


class Objective(StrEnum):
    loss = "loss"
    robust = "robust"
    clean = "clean"


def audit_search(
    space: Annotated[str | None, typer.Option(help="The search space.", show_default="residual")] = None,
    scorer: Annotated[
        list[str] | None, typer.Option(help="A scorer to audit. Repeatable.", show_default="the space's own")
    ] = None,
    *,
    training: Training,
    networks: Annotated[
        int | None,
        typer.Option(min=FEWEST_NETWORKS, max=MOST_NETWORKS, help="How many to sample.", show_default="30"),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=20, help="Final trainings of each.", show_default="2")
    ] = None,
    held_out: Annotated[
        int | None,
        typer.Option(
            min=2, help="Training images that evaluate them.", show_default="a fifth, at most 2,000"
        ),
    ] = None,
    sample: Annotated[
        Path | None, typer.Option(help="An earlier audit's sample.json, in place of new trainings.")
    ] = None,
    objective: Annotated[Objective, typer.Option(help="What scorers should predict.")] = Objective.loss,
    seed: Seed = 0,
    out: Out = Path("runs/audit"),
    launch: Launch,
    machine: Machine,
    cluster: Cluster,
    as_json: Json = False,
) -> None:
    """Train sampled networks properly, and say whether each scorer would have ranked them so."""
    from robustbench_nas.api.audit import Sampling, plan_audit
    from robustbench_nas.reporting.audit.writing import audit_table, provenance
    from robustbench_nas.reporting.formats.console import print_table

    sampling = Sampling(space, scorer or (), networks, seeds, held_out, sample, seed)
    audit = plan_audit(asdict(training), launch.overrides(), sampling, out, cluster.execution(machine))
    if not launch.start(audit.run):
        raise typer.Exit(1)
    findings = audit.report(objective.value, command_line())
    if as_json:
        print(findings.model_dump_json(indent=1))
    else:
        print_table(audit_table(findings), stdout(), provenance(findings))
    tell(f"The table, the plot and the sample are in {audit.report_folder}.")
