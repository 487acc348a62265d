"""Working on the parts of a batch, one after another and in several processes, as though on the whole."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from robustbench_nas.core.component import Component
from robustbench_nas.defenses.method import per_example_state
from robustbench_nas.defenses.protocol import Defense
from robustbench_nas.runtime.team import Team
from robustbench_nas.runtime.torch_internals import copy_all, is_batch_norm
from robustbench_nas.training.batches import Batch
from robustbench_nas.training.cut import Cut
from robustbench_nas.training.defense_state import optimizers_of, weights_of
from robustbench_nas.training.settings import TrainSettings
from robustbench_nas.training.whole_draws import WholeDraws

Found = TypeVar("Found")
Terms = Sequence[Tensor | None]
_ALIGNMENT = 16  # Kernels read several values at once from aligned memory.


def parts_matter(settings: TrainSettings, has_batch_norm: bool, defense: Component) -> bool:
    """Whether their number may change more than rounding. A user's loss need not be a mean over images."""
    return (has_batch_norm or defense.is_users) and not settings.sync_batch_norm


@dataclass(frozen=True)
class Sharing:
    """How a training spreads its batches."""

    processes: int = 1
    """A rehearsal has parts of the size that so many get, though it runs alone."""
    finer: int = 1
    """Each part is cut into so many again, for want of memory."""
    team: Team = field(default_factory=Team)

    def parts(self, asked: int, *, is_fixed: bool) -> int:
        """`is_fixed` says that the number changes the result, so that the processes must make do with it."""
        return self.finer * (asked if is_fixed else self.processes * math.ceil(asked / self.processes))


class BatchPart(NamedTuple):
    number: int
    """Among those of this process."""
    rows: range
    """Its places in the whole batch."""
    share: float
    batch: Batch


class Parts:
    """Each part starts from the same random state and running statistics. Their results are averaged."""

    def __init__(self, cut: Cut, model: nn.Module, defense: Defense, device: torch.device) -> None:
        self._cut, self._team, self._defense, self._device = cut, cut.team, defense, device
        self._optimizers = optimizers_of(defense)  # These step in the middle of the work.
        self._norms = list(filter(is_batch_norm, model.modules()))
        self._draws, self._waiting = WholeDraws(device), dict[Optimizer, _Sum]()

    def start_epoch(self) -> None:
        self._draws = WholeDraws(self._device)

    def begin(self, batch: Batch, size: int) -> None:
        """`batch` has this process's rows of a batch of `size` images."""
        own, self._size = self._cut.parts(size), size
        pieces = (
            [batch]
            if len(own) == 1
            else map(Batch, *(part.split([len(rows) for rows, _ in own]) for part in batch))
        )
        self._parts = [BatchPart(number, *own[number], piece) for number, piece in enumerate(pieces)]
        if not self._cut.is_whole:
            self._share, self._agreed = sum(part.share for part in self._parts), self._statistics()

    def each(self, work: Callable[[BatchPart], Found]) -> list[Found]:
        if self._cut.is_whole:
            return [work(self._parts[0])]
        found, start = [], self._statistics()
        mean = start.clone()
        for part in self._parts:
            is_last = part is self._parts[-1]
            with ExitStack() as stack:
                stack.enter_context(self._draws.of(part.rows, self._size, is_last=is_last))
                for optimizer in self._optimizers:
                    stack.enter_context(
                        optimizer.register_step_pre_hook(partial(self._before_step, part, is_last))
                    )
                found.append(work(part))
            if len(self._parts) > 1:
                mean.add_(self._statistics() - start, alpha=part.share / self._share)
                self._set_statistics(mean if is_last else start)
        return found

    def mean(self, work: Callable[[BatchPart], Terms], like: Sequence[Tensor]) -> Terms:
        """Over all parts of all processes. `work` gives a tensor, or None, for each of `like`."""
        if self._cut.is_whole:
            return work(self._parts[0])
        total = _Sum([*like, self._agreed])
        self.each(lambda part: total.add(work(part), part.share))
        total.add([*[None] * len(like), self._statistics() - self._agreed], self._share)
        *means, moved = total.over(self._team)
        assert moved is not None
        self._set_statistics(self._agreed.add_(moved))
        self._draws.settle()
        return means

    def share_rows(self, tables: Sequence[Tensor], ids: Tensor) -> None:
        """Give every process the rows of `tables` that each has written in this step."""
        if self._team.size > 1 and tables:
            every_id = self._gathered(ids)
            for table in tables:
                table[every_id] = self._gathered(table[ids])

    def _gathered(self, own: Tensor) -> Tensor:
        whole, rows = own.new_zeros(self._size, *own.shape[1:]), self._cut.rows(self._size)
        if self._share:
            whole[rows.start : rows.stop] = own
        self._team.add_up(whole)
        return whole

    def _before_step(self, part: BatchPart, is_last: bool, optimizer: Optimizer, *_: object) -> None:
        """An optimiser passes over weights without a gradient, so it moves them only in the last part."""
        weights = weights_of(optimizer)
        if optimizer not in self._waiting:
            self._waiting[optimizer] = _Sum(weights)
        self._waiting[optimizer].add([weight.grad for weight in weights], part.share)
        means = self._waiting.pop(optimizer).over(self._team) if is_last else [None] * len(weights)
        for weight, mean in zip(weights, means, strict=True):
            weight.grad = mean

    def _running(self) -> list[Tensor]:
        """Batch norm's statistics, and the defense's own buffers but for those of examples."""
        found = [one for norm in self._norms for one in (norm.running_mean, norm.running_var)]
        if isinstance(self._defense, nn.Module):
            tables = set(per_example_state(self._defense))
            found += (one for one in self._defense.buffers(recurse=False) if one not in tables)
        return [one for one in found if one is not None and one.dtype == torch.float32]

    def _statistics(self) -> Tensor:
        return torch.cat(
            [torch.empty(0, device=self._device), *(one.detach().flatten() for one in self._running())]
        )

    @torch.no_grad()
    def _set_statistics(self, values: Tensor) -> None:
        if running := self._running():
            pieces = values.split([one.numel() for one in running])
            copy_all(running, list(map(Tensor.view_as, pieces, running)))


class _Sum:
    """Its tensors lie in one block of memory for each dtype, so that the processes exchange them at once."""

    def __init__(self, like: Sequence[Tensor]) -> None:
        like, self._has_term = [*like, like[0].new_empty(len(like), dtype=torch.float32)], [False] * len(like)
        sizes, starts = Counter[torch.dtype](), []
        for tensor in like:
            starts.append(sizes[tensor.dtype])
            sizes[tensor.dtype] += _ALIGNMENT * math.ceil(tensor.numel() / _ALIGNMENT)
        self._blocks = {dtype: like[0].new_zeros(size, dtype=dtype) for dtype, size in sizes.items()}
        # A fused optimiser needs each gradient in its weight's layout.
        *self._sums, self._counts = (
            self._blocks[tensor.dtype].as_strided(
                tensor.shape, torch.empty_like(tensor, device="meta").stride(), start
            )
            for tensor, start in zip(like, starts, strict=True)
        )

    @torch.no_grad()
    def add(self, terms: Terms, share: float) -> None:
        for place, term in enumerate(terms):
            if term is not None:
                self._sums[place].add_(term, alpha=share)
                self._has_term[place] = True

    def over(self, team: Team) -> Terms:
        """None stands where no process had a term. Only a process that lacks one waits for its device."""
        has_term = self._has_term
        if team.size > 1:
            if all(has_term):
                self._counts.fill_(1)
            else:
                self._counts.copy_(torch.tensor(has_term))
            for block in self._blocks.values():
                team.add_up(block)
            has_term = has_term if all(has_term) else (self._counts > 0).tolist()
        return [total if is_there else None for total, is_there in zip(self._sums, has_term, strict=True)]
