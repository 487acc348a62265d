"""rbnas audit-search."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from robustbench_nas.cli import cluster
from robustbench_nas.cli.options import DataDir, Device, DryRun, Json, Settings, Yes, stderr, stdout
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.text import printable
from robustbench_nas.plugins.registry import Kind, available, singular
from robustbench_nas.store.samples import FEWEST_NETWORKS, MOST_NETWORKS, read_sample


class Objective(StrEnum):
    loss = "loss"
    robust = "robust"
    clean = "clean"


def audit_search(
    space: Annotated[str | None, typer.Option(help="The search space.", show_default="residual")] = None,
    scorer: Annotated[
        list[str] | None, typer.Option(help="A scorer to audit. Repeatable.", show_default="the space's own")
    ] = None,
    dataset: Annotated[str | None, typer.Option(help="A dataset's name, an image folder or a file.")] = None,
    eps: Annotated[str | None, typer.Option(help="The perturbation budget, such as 0.3 or 8/255.")] = None,
    norm: Annotated[str | None, typer.Option(help="linf, l2 or l1.", show_default="linf")] = None,
    recipe: Annotated[str | None, typer.Option(help="That of the final trainings, such as fast.")] = None,
    defense: Annotated[
        str | None, typer.Option(help="That of the final trainings.", show_default="pgd")
    ] = None,
    networks: Annotated[
        int | None,
        typer.Option(min=FEWEST_NETWORKS, max=MOST_NETWORKS, help="How many to sample.", show_default="30"),
    ] = None,
    seeds: Annotated[
        int | None, typer.Option(min=1, max=20, help="Final trainings of each.", show_default="2")
    ] = None,
    held_out: Annotated[
        int | None,
        typer.Option(min=2, help="Training images that judge them.", show_default="a fifth, at most 2,000"),
    ] = None,
    sample: Annotated[
        Path | None, typer.Option(help="An earlier audit's sample.json, in place of new trainings.")
    ] = None,
    objective: Annotated[Objective, typer.Option(help="What scorers should predict.")] = Objective.loss,
    seed: Annotated[int, typer.Option(min=0, max=9999, help="It draws the networks.")] = 0,
    settings: Settings = None,
    out: Annotated[Path, typer.Option(help="The run folder.")] = Path("runs/audit"),
    data_dir: DataDir = None,
    device: Device = "auto",
    workers: cluster.Workers = None,
    executor: cluster.Executor = cluster.Executor.local,
    partition: cluster.Partition = None,
    gpus: cluster.Gpus = None,
    gpu_type: cluster.GpuType = None,
    time_limit: cluster.TimeLimit = None,
    memory: cluster.Memory = None,
    account: cluster.Account = None,
    qos: cluster.Qos = None,
    constraint: cluster.Constraint = None,
    dry_run: DryRun = False,
    yes: Yes = False,
    as_json: Json = False,
) -> None:
    """Train sampled networks properly, and say whether each scorer would have ranked them so."""
    from robustbench_nas.api.audit import Sampling, plan_audit
    from robustbench_nas.cli.launch import command_line, launch
    from robustbench_nas.execution.options import Execution
    from robustbench_nas.reporting.audit.writing import audit_table, provenance
    from robustbench_nas.reporting.formats.console import print_table

    keys: dict[str, Any] = {
        "dataset": dataset,
        "eps": eps,
        "norm": norm,
        "recipe": recipe,
        "defenses": defense,
    }
    stored = read_sample(sample) if sample else None
    if stored:
        trains = any(setting.strip().startswith(("train.", "network.")) for setting in settings or ())
        if trains or recipe or defense or networks or seeds or held_out:
            raise InputError("The networks of --sample are trained already. Leave out what describes that.")
        space = space or _installed("spaces", stored.space)
        keys |= {
            "dataset": dataset or _installed("datasets", stored.dataset),
            "eps": eps or stored.threat.eps,
        }
        keys["norm"] = norm or stored.threat.norm
    slurm = cluster.slurm_options(
        executor,
        partition=partition,
        gpus=gpus,
        gpu_type=gpu_type,
        minutes=time_limit,
        memory_gb=memory,
        account=account,
        qos=qos,
        constraint=constraint,
    )
    audit = plan_audit(
        keys | {"search": {"space": space} if space else None},
        settings or (),
        scorer or (),
        stored or Sampling(networks or 30, seeds or 2, held_out),
        seed=seed,
        out=out,
        execution=Execution(
            device=device, data_dir=data_dir and data_dir.absolute(), workers=workers, slurm=slurm
        ),
    )
    if launch(audit.run, dry_run=dry_run, yes=yes).failed:
        raise typer.Exit(1)
    findings = audit.report(objective.value, command_line())
    if as_json:
        print(findings.model_dump_json(indent=1))
    else:
        print_table(audit_table(findings), stdout(), provenance(findings))
    stderr().print(
        printable(f"The table, the plot and the sample are in {audit.report_folder}."), soft_wrap=True
    )


def _installed(kind: Kind, stored: str) -> str:
    """A sample may come from anyone, so it cannot name a file to run."""
    if stored.partition(":")[0].strip() not in available(kind):
        raise InputError(
            f"The sample's {singular(kind)} is {stored!r}, which is not installed. "
            f"Name it with --{singular(kind)}."
        )
    return stored
