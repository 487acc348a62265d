"""Replaying a training step as a CUDA graph, which spares the host its thousands of launches."""

import random
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from robustbench_nas.models.borrowing import all_modules
from robustbench_nas.models.state import mark_of, own_values
from robustbench_nas.runtime.torch_internals import leaves_of
from robustbench_nas.training.step.defense_state import optimizers_of, state_of
from robustbench_nas.training.step.function import Step

_CHECKED_STEPS = 2
_ROUNDING = 1e-3  # This and the next are fractions of what the checked steps changed.
_MOST_NOISE = 0.3
_NOISE_FACTOR = 3

Inputs = tuple[Tensor, ...]


class _Saved(NamedTuple):
    weights: list[Tensor]
    others: list[Tensor]
    generator: Tensor


class CannotReplay(Exception):
    """The message says why, as the end of a sentence."""


class Replayed:
    """Runs `call` eagerly a few times. It replays a graph from then on, if that gives those steps' weights.

    `call` is `step` with all but its tensors bound. If no graph can be used, `give_up` is told why.
    """

    def __init__(self, step: Step, call: Callable[..., Tensor], give_up: Callable[[str], None]) -> None:
        self._step, self._call, self._give_up = step, call, give_up
        self._run: Callable[[Inputs], Tensor] = self._warm_up
        self._checked: list[Inputs] = []
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self, *inputs: Tensor) -> Tensor:
        return self._run(inputs)

    def _warm_up(self, inputs: Inputs) -> Tensor:
        """The first step tunes kernels and makes the optimisers' state. It must use the graph's stream."""
        self._device, self._static = inputs[0].device, [tensor.clone() for tensor in inputs]
        self._stream, main = torch.cuda.Stream(self._device), torch.cuda.current_stream(self._device)
        self._stream.wait_stream(main)
        with torch.cuda.stream(self._stream):
            loss = self._call(*inputs)
        main.wait_stream(self._stream)
        self._start, self._host, self._run = self._saved(), self._host_state(), self._watched
        return loss

    def _watched(self, inputs: Inputs) -> Tensor:
        self._checked.append(inputs)
        with _noting_waits() as waits:
            loss = self._call(*inputs)
        host = self._host_state()
        changed = [
            name
            for owner, name in host | self._host
            if host.get((owner, name)) != self._host.get((owner, name))
        ]
        try:
            if waits or changed:
                raise CannotReplay("it waits for the GPU" if waits else f"it changes {changed[0]} in Python")
            if len(self._checked) == _CHECKED_STEPS:
                self._capture()
                self._run = self._replay
        except CannotReplay as reason:
            self._graph, self._run = None, lambda inputs: self._call(*inputs)
            self._give_up(str(reason))
        return loss

    def _capture(self) -> None:
        eager, start = self._saved(), self._start
        try:
            self._graph = graph = torch.cuda.CUDAGraph()
            # Another thread may be loading images.
            with torch.cuda.graph(graph, stream=self._stream, capture_error_mode="thread_local"):
                self._loss = self._call(*self._static)
            first, second = self._repeat_checked(), self._repeat_checked()
        except RuntimeError as error:
            raise CannotReplay(str(error).partition("\n")[0]) from None
        finally:
            self._restore(eager)
        # Some kernels sum in any order, so that two replays differ too.
        change, noise = _distance(eager, start), _NOISE_FACTOR * _distance(first, second)
        if not _distance(first, eager) <= min(_ROUNDING * change + noise, _MOST_NOISE * change):
            raise CannotReplay("the graph gave other weights than the code")

    def _repeat_checked(self) -> _Saved:
        self._restore(self._start)
        for inputs in self._checked:
            self._replay(inputs)
        return self._saved()

    def _replay(self, inputs: Inputs) -> Tensor:
        assert self._graph is not None
        for static, tensor in zip(self._static, inputs, strict=True):
            static.copy_(tensor)
        self._graph.replay()
        return self._loss.detach().clone()

    def _tensors(self) -> tuple[list[Tensor], list[Tensor]]:
        """Returns the weights, and all other tensors that a step changes."""
        step, defense = self._step, self._step.objective.defense
        owners = step.model, state_of(defense)
        moments = leaves_of([list(own.state.values()) for own in (step.optimizer, *optimizers_of(defense))])
        others = [*(buffer for owner in owners for buffer in owner.buffers()), *moments]
        weights = [
            weight.detach() for owner in owners for weight in owner.parameters() if weight.requires_grad
        ]
        return weights, [part for part in others if isinstance(part, Tensor)]

    def _saved(self) -> _Saved:
        weights, others = ([tensor.clone() for tensor in group] for group in self._tensors())
        return _Saved(weights, others, torch.cuda.get_rng_state(self._device))

    def _restore(self, saved: _Saved) -> None:
        torch.cuda.set_rng_state(saved.generator, self._device)
        for tensor, value in zip(chain(*self._tensors()), (*saved.weights, *saved.others), strict=True):
            tensor.copy_(value)

    def _host_state(self) -> dict[tuple[int, str], Any]:
        """Describes all that a graph would freeze: the modules' attributes, and the host's generators."""
        owners = all_modules(self._step.model), all_modules(state_of(self._step.objective.defense))
        return {
            (id(module), f"{type(module).__name__}.{name}"): _Identity(value)
            for modules in owners
            for module in modules
            for name, value in own_values(module).items()
        } | {
            (0, "the state of `random`"): random.getstate(),
            (0, "the state of NumPy's generator"): str(np.random.get_state()),
            (0, "the state of the CPU's generator"): torch.get_rng_state().tolist(),
            (0, "the optimisers' state"): len(self._tensors()[1]),
        }


class _Identity:
    """It equals that of the same value. A tensor may change in place, since a graph does that too."""

    def __init__(self, value: Any) -> None:
        self._value, self._mark = value, None if isinstance(value, Tensor) else mark_of(value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and self._value is other._value and self._mark == other._mark

    __hash__ = None  # type: ignore[assignment]


@contextmanager
def _noting_waits() -> Iterator[list[warnings.WarningMessage]]:
    """A wait would break a capture, which can leave torch's generator unusable."""
    before, waits = torch.cuda.get_sync_debug_mode(), list[warnings.WarningMessage]()
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode(before)
    waits += [warning for warning in caught if "called a synchronizing" in str(warning.message)]


def _distance(first: _Saved, second: _Saved) -> float:
    pairs = zip(first.weights, second.weights, strict=True)
    return float(torch.stack([(one - other).norm().float() for one, other in pairs]).norm())
