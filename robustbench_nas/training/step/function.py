"""One training step, as a function of tensors: the batch, eps, the learning rate and the seed."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.defenses.method import per_example_state
from robustbench_nas.evaluation.probes.gradient_errors import graph_nodes
from robustbench_nas.runtime.process_group import ProcessGroup
from robustbench_nas.runtime.torch_internals import is_batch_norm
from robustbench_nas.training.loop.batches import Batch
from robustbench_nas.training.step.defense_state import optimised_by, optimizers_of, weights_of
from robustbench_nas.training.step.objective import Objective
from robustbench_nas.training.step.optimizers import set_rate
from robustbench_nas.training.step.shards import Shard
from robustbench_nas.training.step.weight_perturbation import worsened


class Step:
    """In one process it reads no value back and changes its tensors in place, so it can be replayed."""

    def __init__(
        self,
        model: nn.Module,
        objective: Objective,
        optimizer: Optimizer,
        threat: ThreatModel,
        group: ProcessGroup,
    ) -> None:
        self.model, self.objective, self.optimizer = model, objective, optimizer
        self._threat, self._group, self._settings = threat, group, objective.settings
        self._weights = weights_of(optimizer)
        self.perturbs_weights = False
        """Whether AWP has begun."""
        self.idle_parameters: int | None = None
        """How many parameters in the first step's loss no optimiser has."""

    def __call__(self, batch: Batch, shard: Shard, eps: Tensor | float, rate: Tensor, seed: Tensor) -> Tensor:
        """Update the weights, and return the loss. `batch` has the rows of `shard`."""
        settings, threat = self._settings, self._threat.with_eps(eps)
        parts = list(map(Batch, *(column.split(list(map(len, shard.parts))) for column in batch)))
        examples, tables = dict[int, Tensor | None](), per_example_state(self.objective.defense)
        if self.perturbs_weights:
            before = [table[batch.ids] for table in tables]
            self._backward(parts, examples, shard, threat, seed)
            for table, rows in zip(tables, before, strict=True):  # The defense's state must move only once.
                table[batch.ids] = rows
            with worsened(list(self.model.parameters()), settings.awp):
                loss = self._backward(
                    parts, {} if settings.awp_from is None else examples, shard, threat, seed
                )
        else:
            loss = self._backward(parts, examples, shard, threat, seed)
        self._exchange_rows(tables, batch.ids, shard)
        if settings.clip:
            nn.utils.clip_grad_norm_(self._weights, settings.clip)
        set_rate(self.optimizer, rate, settings)
        self.optimizer.step()
        return loss

    def _backward(
        self,
        parts: Sequence[Batch],
        examples: dict[int, Tensor | None],
        shard: Shard,
        threat: ThreatModel,
        seed: Tensor,
    ) -> Tensor:
        """Give the weights the gradient of the whole batch's loss. Missing `examples` are made and noted."""
        is_whole = len(parts) == self._group.size == 1
        deferred = [] if is_whole else optimizers_of(self.objective.defense)
        gradients, losses = dict[Tensor, Tensor](), []
        for number, (part, fraction) in enumerate(zip(parts, shard.fractions, strict=True)):
            generator = ImageGenerator(seed, part.ids)
            with _deferring(deferred, gradients, fraction):
                if number not in examples:
                    examples[number] = self.objective.examples(part, threat, generator)
                loss = self.objective.loss(part, examples[number], threat, generator)
            if self.idle_parameters is None:
                self.idle_parameters = self._count_idle(loss)
            # The attack may have left gradients. They become None rather than zero, so that momentum and
            # weight decay don't move the ops that a search has not sampled.
            self.optimizer.zero_grad(set_to_none=True)
            loss.backward()
            losses.append(fraction * loss.detach())
            if not is_whole:
                _take_gradients(self._weights, gradients, fraction)
        loss = torch.stack(losses).sum()
        if not is_whole:
            weights = [*self._weights, *(weight for own in deferred for weight in weights_of(own))]
            self._all_reduce(loss, [weight for weight in weights if weight.requires_grad], gradients)
            for weight in weights:
                weight.grad = gradients.get(weight)
            for own in deferred:
                own.step()
        return loss

    def _all_reduce(self, loss: Tensor, weights: list[Tensor], gradients: dict[Tensor, Tensor]) -> None:
        """Sum the loss and the gradients over the processes, and average their running statistics."""
        if self._group.size == 1:
            return
        unused = [place for place, weight in enumerate(weights) if weight not in gradients]
        uses, statistics = loss.new_ones(len(weights)), self._statistics()
        for place in unused:
            uses[place], gradients[weights[place]] = 0, torch.zeros_like(weights[place])
        self._group.add_up([loss, uses, *statistics, *map(gradients.__getitem__, weights)])
        for values in statistics:
            values /= self._group.size
        for place in unused:  # Only a process that lacks a gradient waits for its device here.
            if not uses[place]:
                del gradients[weights[place]]

    def _statistics(self) -> list[Tensor]:
        """Those of batch norm, and the defense's own buffers but for its tables of examples."""
        owners, defense = [one for one in self.model.modules() if is_batch_norm(one)], self.objective.defense
        tables = set(per_example_state(defense))
        return [
            values
            for owner in (*owners, defense)
            if isinstance(owner, nn.Module) and owner.training
            for values in owner.buffers(recurse=False)
            if values.is_floating_point() and values not in tables
        ]

    def _exchange_rows(self, tables: Sequence[Tensor], ids: Tensor, shard: Shard) -> None:
        """Give every process the rows of `tables` that each has written. An example is in only one."""
        if self._group.size == 1 or not tables:
            return
        written = [ids, *(table[ids] for table in tables)]
        whole = [rows.new_zeros(shard.size, *rows.shape[1:]) for rows in written]
        for every, own in zip(whole, written, strict=True) if shard.counts else ():
            every[shard.rows] = own
        self._group.add_up(whole)
        for table, rows in zip(tables, whole[1:], strict=True):
            table[whole[0]] = rows

    def _count_idle(self, loss: Tensor) -> int:
        known = {*self._weights, *optimised_by(self.objective.defense)}
        leaves = {getattr(node, "variable", None) for node in graph_nodes(loss)}
        return sum(leaf.numel() for leaf in leaves - known if isinstance(leaf, nn.Parameter))


@contextmanager
def _deferring(optimizers: list[Optimizer], sums: dict[Tensor, Tensor], fraction: float) -> Iterator[None]:
    """Meanwhile the defense's own optimisers lose their gradients to `sums`, and so move nothing yet."""
    with ExitStack() as stack:
        for optimizer in optimizers:
            stack.enter_context(
                optimizer.register_step_pre_hook(
                    lambda own, *_: _take_gradients(weights_of(own), sums, fraction)
                )
            )
        yield


def _take_gradients(weights: Sequence[Tensor], sums: dict[Tensor, Tensor], fraction: float) -> None:
    for weight in weights:
        if (gradient := weight.grad) is not None:
            sums[weight] = (
                sums[weight].add_(gradient, alpha=fraction) if weight in sums else gradient.mul_(fraction)
            )
            weight.grad = None
