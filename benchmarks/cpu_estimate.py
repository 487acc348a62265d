"""Checks the estimate against the CPU time of short runs: python -m benchmarks.cpu_estimate

Each line is a training or a search's trial on one thread, and then each attack on the trained model.
"""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

from robustbench_nas.api.runs import plan_alone
from robustbench_nas.core.genotype import SpaceGenotype
from robustbench_nas.execution.options import Execution
from robustbench_nas.grids.grid import resolve_grid
from robustbench_nas.grids.reading import Document
from robustbench_nas.planning.cost.yardstick import Yardstick
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.stages.compute import compute_stage
from robustbench_nas.stages.inputs import open_data
from robustbench_nas.stages.kinds.searching import trial_spec
from robustbench_nas.stages.specs import Stage
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.run_folder import RunFolder

EPS = {"mnist": 0.1, "cifar10": 8 / 255}
# The model, the data, the defense, the epochs, the images of each, and the batch size.
TRAININGS = [
    ("fastnet:width=0.45", "cifar10", "fgsm-rs", 3, 8000, 128),
    ("fastnet", "mnist", "pgd:steps=5", 2, 2000, 64),
    ("fastnet:width=0.7", "cifar10", "trades:steps=5", 2, 2000, 32),
    ("resnet18:width=0.0625", "mnist", "fgsm-rs", 3, 6000, 64),
    ("resnet18:width=0.25", "cifar10", "pgd:steps=3", 1, 2100, 128),
    ("resnet18:width=0.1875", "mnist", "trades:steps=3", 2, 1100, 64),
    ("vgg16:width=0.125", "cifar10", "pgd", 2, 2000, 64),
    ("vgg16:width=0.5", "mnist", "fgsm-rs", 2, 1100, 128),
    ("vgg16:width=0.1875", "cifar10", "trades", 1, 2100, 32),
]
# The seed that draws a network of the space `residual`, the data, the defense and the images.
TRIALS = [
    (11, "cifar10", "fgsm-rs", 4000),
    (12, "mnist", "fgsm-rs", 4000),
    (13, "cifar10", "pgd:steps=3", 2000),
    (14, "mnist", "trades:steps=3", 2000),
]


def compare(name: str, specs: list[Stage]) -> None:
    yardstick, known = Yardstick(torch.device("cpu")), {spec.key: spec for spec in specs}
    with tempfile.TemporaryDirectory() as folder:
        run = RunFolder(Path(folder))
        for spec in specs:
            write_atomically(run.stage(spec.key).spec_file, spec.model_dump_json())
            started = time.process_time()
            estimate, timed = yardstick.seconds(spec, known), time.process_time()
            record = compute_stage(run, spec.key, device="cpu", data_dir=None, progress=lambda _: None)
            seconds = time.process_time() - timed
            run.stage(spec.key).write_record(record)
            shown = f"  {spec.attack.name}" if hasattr(spec, "attack") else name
            print(
                f"{shown:<56} {seconds:5.1f} s, estimated {estimate:5.1f} ({estimate / seconds:.2f}) "
                f"in {timed - started:.2f} s",
                *(warning.code for warning in record.result.warnings if "recovered" in warning.code),
                flush=True,
            )


def planned(kind: Any, keys: dict[str, Any], dataset: str) -> Stage:
    keys |= {"dataset": dataset, "eps": EPS[dataset]}
    run = plan_alone(kind, keys, {}, 0, Path("unused"), Execution("cpu", workers=1))
    return run.plan.specs[run.last_key]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--attack", action="append", default=[], help="Also attack 200 test images so.")
    attacks = parser.parse_args().attack
    for model, dataset, defense, epochs, images, batch_size in TRAININGS:
        train = {"epochs": epochs, "epoch_images": images, "batch_size": batch_size, "keep": "auto"}
        keys = {"models": [model], "defenses": [defense], "train": train, "dataset": dataset}
        keys |= {"eps": EPS[dataset], "attacks": attacks, "ranking_attack": "", "test_images": 200}
        specs = make_plan(resolve_grid(Document(keys, Path("estimate")), None, {}, [0]), (), None).specs
        wanted = [spec for spec in specs.values() if getattr(spec, "attack", True)]
        compare(f"{model} + {defense}, {dataset}", wanted)
    for seed, dataset, defense, images in TRIALS:
        search: Any = planned("search", {"search": {"defense": defense, "epoch_images": images}}, dataset)
        info, data = open_data(search.data, None)
        network = search.drawn(info, search.settings.size(SpaceGenotype), seed)
        compare(f"trial {seed} + {defense}, {dataset}", [trial_spec(search, network, len(data))])


if __name__ == "__main__":
    main()
