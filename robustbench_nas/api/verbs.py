"""`rb.bench`, `rb.train` and `rb.search`."""

import os
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from robustbench_nas.api.arguments import Arguments
from robustbench_nas.api.runs import Run, bench_grid, plan_alone, plan_grid
from robustbench_nas.core.errors import UselessModelError
from robustbench_nas.core.genotype import GenotypeNetwork
from robustbench_nas.core.paths import PathLike, user_path
from robustbench_nas.core.records import Record
from robustbench_nas.core.results import ModelResult, SearchResult
from robustbench_nas.grids.effects import LoneStage
from robustbench_nas.grids.reading import Document, checked_document, overrides_from
from robustbench_nas.plugins.objects import without_numbers
from robustbench_nas.reporting.report import Report
from robustbench_nas.stages.inputs import finished_model


def bench(
    grid: PathLike | Mapping[str, Any] | None = None,
    *,
    dataset: Any = None,
    eps: float | str | None = None,
    norm: Any = None,
    time_budget: str | float | None = None,
    out: PathLike | None = None,
    name: str = "grid",
    profile: str | None = None,
    set: Mapping[str, Any] | None = None,
    seeds: int | Sequence[int] | None = None,
    only: str | Sequence[str] = (),
    device: str | torch.device = "auto",
    data_dir: PathLike | None = None,
    workers: int | None = None,
    slurm: Mapping[str, Any] | None = None,
    progress: bool = True,
) -> Report:
    """Search, train and attack what a grid names, write its report, and return it. The same call resumes.

    `grid` is a file, a built-in grid's name, or a dict of the same keys, in which an object can stand
    wherever a name does. A dict is called `name`, which tells it from other grids in the folder. `set`
    changes keys. A stage that fails gives a warning, and a gap in the report.

    `time_budget`, such as "15m", sets the lengths that are left out. With `dataset` and `eps` it needs no
    grid: rbnas then chooses the network and the defense, and `rb.load_model(out)` gives the winner.

    >>> grid = {"dataset": "digits", "eps": 0.1, "models": ["lenet:width=0.1"], "ranking_attack": "fgsm"}
    >>> report = rb.bench(grid, out="runs/a", set={"train.epochs": 1}, workers=1, progress=False)
    >>> [record["attack"] for record in report.records()]
    ['clean', 'fgsm', 'worst case']
    """
    arguments = Arguments(lone_split="test")
    changes, seeds = arguments.changes(set), arguments.layer({"seeds": seeds}, "seeds").get("seeds")
    given = {"dataset": dataset, "eps": eps, "norm": norm, "time_budget": time_budget}
    problem = arguments.layer(given, "The arguments")
    source: Document | str | None = os.fspath(grid) if isinstance(grid, str | os.PathLike) else None
    shown = [repr(source)] if source else []
    if grid is not None and source is None:
        keys, path = arguments.layer(grid, "The grid"), Path(f"{name}.toml")
        shown, source = [repr(keys)], Document(checked_document(keys, path), path)
    execution = arguments.execution(device, data_dir, workers, slurm)
    resolved = bench_grid(source, problem, profile, overrides_from(changes.items()), seeds, execution)
    for warning in resolved.warnings:
        warnings.warn(warning, stacklevel=2)
    tables = [only] if isinstance(only, str) else list(only)
    keywords = problem | {"profile": profile, "set": changes, "seeds": seeds, "only": tables}
    call = ", ".join([*shown, *(f"{key}={value!r}" for key, value in keywords.items() if value)])
    with arguments.calling(progress, stored=True) as console:
        run = plan_grid(resolved, tables, None if out is None else user_path(out), execution)
        arguments.check_stays_here(run)
        run.estimate(console)
        summary = run.start(without_numbers(f"rb.bench({call})"), console)
    for key, failure in summary.failed.items():
        warnings.warn(
            f"A stage failed: {failure.message} Its log is {run.folder.stage(key).log_file}.", stacklevel=2
        )
    return run.report()


def train(
    model: Any,
    *,
    dataset: Any = None,
    eps: float | str | None = None,
    norm: Any = None,
    defense: Any = None,
    recipe: Any = None,
    time_budget: str | float | None = None,
    seed: int = 0,
    set: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    device: str | torch.device = "auto",
    data_dir: PathLike | None = None,
    progress: bool = True,
) -> nn.Module:
    """Train one network, and return it on the CPU in eval mode. It takes pixels in [0, 1].

    `model` is a name, a search's find, a function that makes a network, or a module, of which a copy is
    trained. `defense` defaults to "pgd". A `recipe` fills in whatever is left out, the network too if `model`
    is None. `time_budget`, such as "10m", sets the length. With `out`, the training is stored in that folder,
    and the same call resumes it.

    >>> trained = rb.train(model, dataset=(images, labels), eps=0.1, set={"train.epochs": 1}, progress=False)
    >>> trained(images).shape[1]
    10
    """
    keys = {
        "models": model,
        "dataset": dataset,
        "eps": eps,
        "norm": norm,
        "defenses": defense,
        "recipe": recipe,
        "time_budget": time_budget,
    }
    with _alone("train", keys, seed, set, out, device, data_dir, progress) as (run, _):
        run.folder.stage(run.last_key).digest()  # This refuses a damaged file.
        return finished_model(run.folder, run.last_key, run.execution.data_dir)


def search(
    *,
    dataset: Any,
    eps: float | str,
    norm: Any = None,
    strategy: Any = None,
    defense: Any = None,
    time_budget: str | float | None = None,
    seed: int = 0,
    set: Mapping[str, Any] | None = None,
    out: PathLike | None = None,
    device: str | torch.device = "auto",
    data_dir: PathLike | None = None,
    progress: bool = True,
) -> GenotypeNetwork:
    """Search for one network. `rb.create_model`, `rb.train` and a grid's `models` take what it returns.

    That has the `genotype` found, and the `size` that the keys of `[network]` give. By default the strategy
    "surrogate" searches the space "residual". The paper's bandits search its cells, the space "edges".

    >>> small = {"search.space": "residual:max_multiply_adds=2e4", "search.trials": 2}
    >>> small["search.scorer"] = "training:images=64"
    >>> found = rb.search(dataset="digits", eps=0.1, strategy="random", set=small, progress=False)
    >>> rb.create_model(found, dataset="digits")(images).shape[1]
    10
    """
    keys = {
        "dataset": dataset,
        "eps": eps,
        "norm": norm,
        "strategies": strategy,
        "time_budget": time_budget,
        "search": {"defense": defense},
    }
    with _alone("search", keys, seed, set, out, device, data_dir, progress) as (run, record):
        assert isinstance(record.result, SearchResult)
        (block,) = run.grid.tables[0].blocks.values()
        genotype = record.result.genotype
        return GenotypeNetwork(genotype=genotype, size=block.network.for_kind(type(genotype)))


@contextmanager
def _alone(
    kind: LoneStage,
    keys: dict[str, Any],
    seed: int,
    changes: Mapping[str, Any] | None,
    out: PathLike | None,
    device: str | torch.device,
    data_dir: PathLike | None,
    progress: bool,
) -> Iterator[tuple[Run, Record]]:
    """Gives one finished search or training. Without `out`, its folder lasts until the block ends."""
    # What a search finds names its space by that object's fingerprint.
    arguments = Arguments(lone_split="train", fingerprints=out is not None or kind == "search")
    layer = arguments.layer(keys | {"seed": seed}, "The arguments")
    seed, overrides = layer.pop("seed", seed), overrides_from(arguments.changes(changes).items())
    execution = arguments.execution(device, data_dir, 1, None)
    with ExitStack() as stack:
        console = stack.enter_context(arguments.calling(progress, stored=out is not None))
        folder = user_path(out or stack.enter_context(tempfile.TemporaryDirectory(prefix="rbnas-")))
        run = plan_alone(kind, layer, overrides, seed, folder, execution)
        arguments.check_stays_here(run)
        run.describe(console)
        summary = run.start(f"rb.{kind}(...)", console)
        if (record := run.last_record()) is None:
            log = run.folder.stage(run.last_key).log_file
            message = " ".join(failure.message for failure in summary.failed.values())
            error = RuntimeError(message)
            error.add_note(log.read_text(encoding="utf-8", errors="replace")[-4000:] if log.exists() else "")
            raise error
        if isinstance(record.result, ModelResult) and (failure := record.result.failure):
            file = run.folder.stage(run.last_key).model_file
            raise UselessModelError(f"{failure} Its weights are in {file}." if out else failure)
        for warning in record.result.warnings:
            warnings.warn(f"{warning.code}: {warning.message}", stacklevel=4)
        yield run, record
