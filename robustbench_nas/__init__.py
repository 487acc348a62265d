"""Which architecture, trained with which defense, is really robust.

The names in `__all__` are the whole public Python interface.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from robustbench_nas.core.errors import InputError

if TYPE_CHECKING:
    from robustbench_nas.core.data_info import DataInfo
    from robustbench_nas.evaluation.api import evaluate
    from robustbench_nas.models.api import create_model, load_model
    from robustbench_nas.strategies.api import optimize

__all__ = ["DataInfo", "InputError", "create_model", "evaluate", "load_model", "optimize"]

# Imported on first use: torch takes seconds to load, and listing or reporting never needs it.
_HOMES = {
    "DataInfo": "core.data_info",
    "create_model": "models.api",
    "evaluate": "evaluation.api",
    "load_model": "models.api",
    "optimize": "strategies.api",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
