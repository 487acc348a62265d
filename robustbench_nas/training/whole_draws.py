"""Giving each image the random numbers of dropout and noise that it would get in the whole batch."""

import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from robustbench_nas.runtime.seeding import restored_globals
from robustbench_nas.runtime.torch_internals import Dispatching, map_tensors, uncompiled

_DRAWING = re.compile("bernoulli|normal|uniform|rand(?!perm)|native_dropout|exponential|multinomial|poisson")


class WholeDraws:
    """Watching torch's calls takes time, so it stops if the first batch has drawn nothing."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._has_drawn, self._watches = device, False, True

    def settle(self) -> None:
        self._watches = self._has_drawn

    @contextmanager
    def of(self, rows: range, size: int, *, is_last: bool) -> Iterator[None]:
        """Meanwhile a draw for the images at `rows` is made for all `size` of them, and cut.

        Only a process's last part moves the generators on, so that all parts start from the same state.
        """
        with ExitStack() as stack:
            if not is_last:
                stack.enter_context(restored_globals(self._device))
            if self._watches and len(rows) < size:
                stack.enter_context(uncompiled())
                stack.enter_context(Dispatching(partial(self._call, rows, size)))
            yield

    def _call(self, rows: range, size: int, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function.overloadpacket.__name__
        if not (torch.Tag.nondeterministic_seeded in function.tags and _DRAWING.match(name)):
            return function(*args, **kwargs)
        self._has_drawn = True
        whole = [_for_all(argument, rows, size) for argument in args]
        is_over_choices = name == "multinomial" and args[0].dim() == 1
        if is_over_choices or all(new is old for new, old in zip(whole, args, strict=True)):
            return function(*args, **kwargs)
        found = map_tensors(lambda drawn: drawn[rows.start : rows.stop].clone(), function(*whole, **kwargs))
        return args[0].copy_(found) if name.endswith("_") else found


def _for_all(argument: Any, rows: range, size: int) -> Any:
    if isinstance(argument, Tensor) and argument.shape[:1] == (len(rows),):
        return torch.cat([argument] * (size // len(rows) + 2)).narrow(0, -rows.start % len(rows), size)
    is_a_shape = isinstance(argument, list) and argument[:1] == [len(rows)]
    return [size, *argument[1:]] if is_a_shape else argument
