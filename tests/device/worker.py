"""A worker process that imports its `compute_stage` from here spends its life with two simulated GPUs."""

import atexit
from contextlib import ExitStack

from robustbench_nas.stages.compute import compute_stage
from tests.device.faults import padded_pooling
from tests.device.simulated import simulated

__all__ = ["compute_stage"]

_for_life = ExitStack()
_for_life.enter_context(simulated(gpus=2, faults=[padded_pooling]))
atexit.register(_for_life.close)
