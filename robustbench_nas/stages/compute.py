"""Computing one stage from its stored spec. This is all that a worker does."""

import platform
from collections.abc import Callable
from pathlib import Path

import torch

from robustbench_nas.core.records import Environment, Record
from robustbench_nas.core.results import ModelResult, Result, ShardResult
from robustbench_nas.core.version import VERSION
from robustbench_nas.models.borrowing import plain_checkpoints
from robustbench_nas.models.cost import count_parameters
from robustbench_nas.runtime.devices import hardware_name, pick_device
from robustbench_nas.runtime.self_check import collected_self_checks
from robustbench_nas.stages.choosing import candidate_stage, chosen_stage
from robustbench_nas.stages.epochs import take_epoch
from robustbench_nas.stages.evaluating import Context, evaluate_stage, measure_stage, shard_stage
from robustbench_nas.stages.inputs import finished_model, read_spec
from robustbench_nas.stages.searching import search_stage
from robustbench_nas.stages.shared_scores import shared_scores_stage
from robustbench_nas.stages.specs import (
    CandidateSpec,
    ChosenSpec,
    EpochSpec,
    EvaluateSpec,
    LoadSpec,
    MeasureSpec,
    ScoresSpec,
    SearchSpec,
    ShardSpec,
    TrainSpec,
    TrialSpec,
)
from robustbench_nas.stages.tracer import Tracer
from robustbench_nas.stages.training import train_stage
from robustbench_nas.stages.trials import trial_stage
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.training.loop.checkpoints import Checkpoints


def compute_stage(
    run: RunFolder, key: str, *, device: str, data_dir: Path | None, progress: Callable[[float], None]
) -> Record:
    spec, folder = read_spec(run, key), run.stage(key)
    torch.set_num_threads(spec.threads)
    made_from = {parent: digest for parent in spec.parents if (digest := run.stage(parent).digest())}
    checkpoints = Checkpoints(folder.checkpoint_file, made_from=made_from)
    context = Context(run, folder, pick_device(device), data_dir, checkpoints, progress)
    result: Result
    pace = product = seconds = None
    for used in (spec, *(read_spec(run, parent) for parent in spec.parents)):
        Tracer(data_dir).check_unchanged(used)
    with (
        collected_self_checks() as self_checks,
        plain_checkpoints(),
    ):
        match spec:
            case SearchSpec():
                (result, seconds), product = search_stage(spec, context), folder.genotype_file
            case TrialSpec():
                result, pace = trial_stage(spec, context)
            case ScoresSpec():
                result = shared_scores_stage(spec, context)
            case TrainSpec():
                (result, pace), product = train_stage(spec, context), folder.model_file
            case CandidateSpec():
                result, pace, seconds = candidate_stage(spec, context)
                product = folder.model_file if folder.model_file.exists() else None
            case ChosenSpec():
                (result, pace, seconds), product = chosen_stage(spec, context), folder.model_file
            case EpochSpec():
                result, product = take_epoch(run, spec), folder.model_file
            case LoadSpec():
                result = ModelResult(parameters=count_parameters(finished_model(run, key, data_dir)))
            case EvaluateSpec():
                result, pace, seconds = evaluate_stage(spec, context)
            case ShardSpec():
                result, pace = ShardResult(), shard_stage(spec, context)
            case MeasureSpec():
                result = measure_stage(spec, context)
    if product:
        folder.write_digest(product)
    files = [
        file for file in (product, folder.per_image_file, *folder.images_files) if file and file.exists()
    ]
    return Record(
        key=key,
        result=result,
        seconds=checkpoints.seconds() if seconds is None else seconds,
        pace=pace,
        environment=_environment(context.device),
        files={file.name: file.stat().st_size for file in files},
        made_from=made_from,
        self_checks=tuple(self_checks),
    )


def _environment(device: torch.device) -> Environment:
    return Environment.model_validate(
        {
            "device": device.type,
            "hardware": hardware_name(device),
            "threads": torch.get_num_threads(),
            "versions": {
                "rbnas": VERSION,
                "python": platform.python_version(),
                "torch": str(torch.__version__),
            },
        }
    )
