"""Which architecture, trained with which defense, is really robust.

The names in `__all__` are the whole public Python interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.version import VERSION

if TYPE_CHECKING:
    from robustbench_nas.api.reports import load_report
    from robustbench_nas.api.verbs import bench, search, train
    from robustbench_nas.attacks.protocol import Attack
    from robustbench_nas.attacks.randomness import ImageGenerator
    from robustbench_nas.core.data_info import DataInfo
    from robustbench_nas.core.threat import ThreatModel
    from robustbench_nas.data.datasets import Dataset
    from robustbench_nas.defenses.protocol import Defense
    from robustbench_nas.evaluation.api import evaluate
    from robustbench_nas.evaluation.distances import distances
    from robustbench_nas.evaluation.result import Evaluation
    from robustbench_nas.models.api import create_model, load_model
    from robustbench_nas.reporting.report import Report
    from robustbench_nas.searching.scorers.protocol import Scorer
    from robustbench_nas.searching.spaces.protocol import Space
    from robustbench_nas.strategies.api import optimize
    from robustbench_nas.strategies.protocol import Strategy

__version__ = VERSION
__all__ = [
    "Attack",
    "DataInfo",
    "Dataset",
    "Defense",
    "Evaluation",
    "ImageGenerator",
    "InputError",
    "Report",
    "Scorer",
    "Space",
    "Strategy",
    "ThreatModel",
    "bench",
    "create_model",
    "distances",
    "evaluate",
    "load_model",
    "load_report",
    "optimize",
    "search",
    "train",
]

# These are imported on first use: torch takes seconds to load, and listing or reporting never needs it.
_HOMES = {
    "Attack": "attacks.protocol",
    "DataInfo": "core.data_info",
    "Dataset": "data.datasets",
    "Defense": "defenses.protocol",
    "Evaluation": "evaluation.result",
    "ImageGenerator": "attacks.randomness",
    "Report": "reporting.report",
    "Scorer": "searching.scorers.protocol",
    "Space": "searching.spaces.protocol",
    "Strategy": "strategies.protocol",
    "ThreatModel": "core.threat",
    "bench": "api.verbs",
    "create_model": "models.api",
    "distances": "evaluation.distances",
    "evaluate": "evaluation.api",
    "load_model": "models.api",
    "load_report": "api.reports",
    "optimize": "strategies.api",
    "search": "api.verbs",
    "train": "api.verbs",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
