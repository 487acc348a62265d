"""Which architecture, trained with which defense, is really robust.

The names in `__all__` are the whole public Python interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.version import VERSION

if TYPE_CHECKING:
    from robustbench_nas.api.attack_objects import create_attack
    from robustbench_nas.api.audit import audit_search
    from robustbench_nas.api.comparison import compare_strategies
    from robustbench_nas.api.evaluation import certify, compare_attacks, distances, evaluate
    from robustbench_nas.api.models import load_model
    from robustbench_nas.api.reports import load_report
    from robustbench_nas.api.verbs import bench, search, train
    from robustbench_nas.attacks.protocol import Attack
    from robustbench_nas.attacks.randomness import ImageGenerator
    from robustbench_nas.core.data_info import DataInfo
    from robustbench_nas.core.threat import ThreatModel
    from robustbench_nas.data.datasets import Dataset
    from robustbench_nas.defenses.protocol import Defense
    from robustbench_nas.evaluation.result import Evaluation
    from robustbench_nas.models.api import create_model
    from robustbench_nas.models.export.exporting import export_model
    from robustbench_nas.reporting.report import Report
    from robustbench_nas.searching.scorers.protocol import Scorer
    from robustbench_nas.searching.scorers.trained import TrainingScorer
    from robustbench_nas.searching.spaces.protocol import Space
    from robustbench_nas.strategies.api import optimize
    from robustbench_nas.strategies.protocol import Strategy
    from robustbench_nas.threats.base import Threat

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
    "Threat",
    "ThreatModel",
    "TrainingScorer",
    "audit_search",
    "bench",
    "certify",
    "compare_attacks",
    "compare_strategies",
    "create_attack",
    "create_model",
    "distances",
    "evaluate",
    "export_model",
    "load_model",
    "load_report",
    "optimize",
    "search",
    "train",
]

# These are imported on first use: torch takes seconds to load, and listing or reporting never needs it.
_MODULES = {
    "api.attack_objects": ["create_attack"],
    "api.audit": ["audit_search"],
    "api.comparison": ["compare_strategies"],
    "api.evaluation": ["certify", "compare_attacks", "distances", "evaluate"],
    "api.models": ["load_model"],
    "api.reports": ["load_report"],
    "api.verbs": ["bench", "search", "train"],
    "attacks.protocol": ["Attack"],
    "attacks.randomness": ["ImageGenerator"],
    "core.data_info": ["DataInfo"],
    "core.threat": ["ThreatModel"],
    "data.datasets": ["Dataset"],
    "defenses.protocol": ["Defense"],
    "evaluation.result": ["Evaluation"],
    "models.api": ["create_model"],
    "models.export.exporting": ["export_model"],
    "reporting.report": ["Report"],
    "searching.scorers.protocol": ["Scorer"],
    "searching.scorers.trained": ["TrainingScorer"],
    "searching.spaces.protocol": ["Space"],
    "strategies.api": ["optimize"],
    "strategies.protocol": ["Strategy"],
    "threats.base": ["Threat"],
}
_HOMES = {name: module for module, names in _MODULES.items() for name in names}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
