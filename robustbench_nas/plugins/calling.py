"""How a plugin is called: which arguments rbnas passes, and when it is ready for use as it is."""

import inspect
import sys
from collections.abc import Mapping, Sequence
from copy import deepcopy
from functools import partial, update_wrapper
from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.plugins.options import Options
from robustbench_nas.plugins.registry import KINDS, Kind, singular

_BATCH = ("model", "x", "y", "threat", "generator")


class Maker:
    """Makes plugins from `target`, which is a factory or a finished plugin.

    An installed plugin's options are keyword-only. A file's or an object's may be any further parameter,
    since users bring code that they wrote without rbnas in mind.
    """

    def __init__(self, kind: Kind, target: Any, *, installed: bool) -> None:
        self.kind, self.target = kind, target
        is_instance = not (
            inspect.isclass(target) or inspect.isroutine(target) or isinstance(target, partial)
        )
        call = getattr(target, "forward", target) if is_instance else target
        self._is_factory = callable(target) and not (kind == "models" and call is not target)
        self._supplied = KINDS[kind].supplied
        if self._is_factory and kind in ("models", "spaces") and not installed:
            self._supplied = int(list(inspect.signature(target).parameters)[:1] == ["info"])
        elif self._is_factory and KINDS[kind].returns and not inspect.isclass(target):
            self._is_factory = not _takes_a_batch(kind, call)
            self._supplied = 0 if self._is_factory else len(_BATCH)
        has_options = self._is_factory or not is_instance
        self.options = Options(target if has_options else lambda: None, None if installed else self._supplied)

    def make(self, arguments: Sequence[Any], stored: Mapping[str, Any]) -> Any:
        options = self.options.typed(stored)
        if self._is_factory:
            return self.target(*arguments[: self._supplied], **options)
        if options:
            return update_wrapper(partial(self.target, **options), self.target)
        if self.kind not in ("models", "defenses", "strategies"):
            return self.target
        # These change as they are used, and one stage's use must not reach the next, or the user's own.
        try:
            return deepcopy(self.target, _detached_tensors(self.target))
        except Exception as error:
            raise InputError(
                f"The {singular(self.kind)} cannot be copied ({error}). Give a function that makes it."
            ) from error


def _detached_tensors(target: Any) -> dict[int, Any]:
    """By id, copies of the tensors that `deepcopy` refuses: sparse ones, and those that a model computed."""
    torch, copies = sys.modules.get("torch"), {}
    waiting, seen = [target], set()
    while torch and waiting:
        if id(value := waiting.pop()) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, torch.nn.Module | dict):
            waiting += (value if isinstance(value, dict) else vars(value)).values()
        elif isinstance(value, list | tuple):
            waiting += value
        elif type(value) is torch.Tensor and (value.grad_fn or value.layout != torch.strided):
            copies[id(value)] = value.detach().clone()
    return copies


def _takes_a_batch(kind: Kind, call: Any) -> bool:
    """Whether `call` is the attack or the loss itself, and not a function that makes one."""
    signature = inspect.signature(call)
    positional = [item for item in signature.parameters.values() if item.kind < item.VAR_POSITIONAL]
    required = [item for item in positional if item.default is item.empty]
    if not required:
        return False
    try:
        signature.bind_partial(*_BATCH)
    except TypeError:
        raise InputError(
            f"The {singular(kind)} takes ({', '.join(item.name for item in positional)}). "
            f"It must take ({', '.join(_BATCH)}), and return {KINDS[kind].returns}."
        ) from None
    return True
