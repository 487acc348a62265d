"""How long a pass may take on a GPU that is not here. No figure of this has been checked on one."""

from typing import NamedTuple

from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.planning.cost.counting import Counts
from robustbench_nas.planning.cost.speed import Speed, Workload


class GPU(NamedTuple):
    """From its maker's data sheet. Rates are dense ones, in TFLOP/s."""

    gigabytes: int
    terabytes_a_second: float
    float32: float
    tf32: float
    bf16: float | None


GPUS = {
    "t4": GPU(16, 0.32, 8.1, 8.1, None),
    "v100": GPU(32, 0.9, 15.7, 15.7, None),
    "rtx3090": GPU(24, 0.936, 35.6, 35.6, 71),
    "rtx4090": GPU(24, 1.008, 82.6, 82.6, 165),
    "l40s": GPU(48, 0.864, 91.6, 183, 362),
    "a100-40gb": GPU(40, 1.555, 19.5, 156, 312),
    "a100": GPU(80, 2.039, 19.5, 156, 312),
    "h100": GPU(80, 3.35, 67, 495, 989),
    "h200": GPU(141, 4.8, 67, 495, 989),
}


class Luck(NamedTuple):
    """How well a network uses a GPU. These are assumptions."""

    fraction_of_rate: float
    fraction_of_bandwidth: float
    seconds_a_launch: float
    overlaps: bool
    """Whether the slowest of the three hides the others."""


AT_BEST, AT_WORST = Luck(0.6, 0.8, 5e-6, True), Luck(0.2, 0.4, 20e-6, False)
ATTACK_PASSES, TRAINING_PASSES = 2, 3
"""In forward passes. Going back costs one more for the images, and another for the weights."""


def find_gpu(name: str) -> GPU:
    if (plain := name.lower().replace(" ", "")) not in GPUS:
        raise InputError(f"No estimate can be made for the GPU {name!r}. {suggest(name, GPUS)}")
    return GPUS[plain]


def is_halved(work: Workload, gpu: GPU) -> bool:
    return work.precision in ("bf16", "auto") and gpu.bf16 is not None


def speed_on(gpu: GPU, luck: Luck, work: Workload, counts: Counts) -> Speed:
    rate = gpu.float32 if work.precision is None else (is_halved(work, gpu) and gpu.bf16) or gpu.tf32
    times = (
        counts.operations / (luck.fraction_of_rate * rate * 1e12),
        counts.moved_bytes
        / (1 + is_halved(work, gpu))
        / (luck.fraction_of_bandwidth * gpu.terabytes_a_second * 1e12),
        counts.launches * luck.seconds_a_launch / work.batch_size,
    )
    return Speed(ATTACK_PASSES, TRAINING_PASSES).times(max(times) if luck.overlaps else sum(times))
