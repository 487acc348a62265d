"""Finished stages with chosen files, made without computing anything."""

from robustbench_nas.core.manifest import PlannedStage, Table
from robustbench_nas.core.records import Record
from robustbench_nas.core.results import ModelResult
from robustbench_nas.core.values import digest
from tests.execution.fakes import manifest
from tests.reporting.runs import CPU


def key(name):
    return f"train-{digest(name)}"


def store(run, name, model=None, parents=()):
    stage = run.stage(key(name))
    stage.path.mkdir(parents=True, exist_ok=True)
    if model:
        stage.model_file.write_bytes(model)
        stage.write_digest(stage.model_file)
    record = Record(
        key=key(name),
        result=ModelResult(parameters=1),
        seconds=1,
        environment=CPU,
        files={stage.model_file.name: len(model)} if model else {},
        made_from={key(parent): run.stage(key(parent)).digest() for parent in parents},
    )
    stage.write_record(record)
    return stage


def plan(grid, *stages, tables=("main",)):
    return manifest().model_copy(
        update={
            "grid": grid,
            "tables": tuple(Table(name=name, title=name, columns=(), rows=()) for name in tables),
            "stages": tuple(PlannedStage(key=key(name), label=name) for name in stages),
        }
    )


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}
