"""The processes that run one training together. If one of them ends, all do."""

import json
import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
from torch import Tensor, distributed

from robustbench_nas.runtime.torch_internals import copy_all

_GPU_TIMEOUT, _START_TIMEOUT = timedelta(minutes=10), timedelta(minutes=15)
_HOST_TIMEOUT = timedelta(days=7)  # The other ranks wait for as long as rank 0 plans, or has other stages.
LOOPBACK = "127.0.0.1"
Found = TypeVar("Found")


class OtherRankError(RuntimeError):
    """Another process has met an error in work that all do together."""


@dataclass
class ProcessGroup:
    """By default it is this process alone. All ranks must make the same calls, in the same order."""

    rank: int = 0
    size: int = 1
    on_host: distributed.ProcessGroup | None = None
    """The group that exchanges tensors on the CPU."""
    is_broken: bool = False
    """Whether this rank has left a job by an error, so that the others may be waiting for any message."""

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks."""
        self._exchange(distributed.all_reduce, tensors)

    def broadcast(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by that of rank 0."""
        self._exchange(distributed.broadcast, tensors, 0)

    def largest(self, number: int) -> int:
        self._exchange(distributed.all_reduce, [found := torch.tensor(number)], distributed.ReduceOp.MAX)
        return int(found)

    def next_job(self, job: dict[str, Any] | None = None) -> dict[str, Any] | None:
        """Give every rank the `job` of rank 0. None dismisses them."""
        text = json.dumps(job).encode()
        content = bytearray(text.ljust(self.largest(len(text))))
        self.broadcast([torch.frombuffer(content, dtype=torch.uint8)])
        return json.loads(content)

    def together(self, work: Callable[[], Found]) -> Found:
        """Run `work`, which exchanges nothing. If it raises an error in any rank, it does in all."""
        try:
            found = work()
        except Exception:
            if self.rank:
                traceback.print_exc()
            self.largest(1)
            raise
        if self.largest(0):
            raise OtherRankError("another process of this training met an error, and printed it")
        return found

    @torch.no_grad()
    def _exchange(
        self, collective: Callable[..., object], tensors: Sequence[Tensor], *options: object
    ) -> None:
        """The tensors of one type and device travel as one block."""
        for kind in dict.fromkeys((one.dtype, one.device) for one in tensors) if self.size > 1 else ():
            alike = [one for one in tensors if (one.dtype, one.device) == kind]
            block = torch.cat([one.flatten() for one in alike])
            try:
                collective(block, *options, group=self.on_host if block.is_cpu else None)
            except RuntimeError as error:
                # This is no fault of the stage, which must go on from its checkpoint as after a kill.
                print(f"Another process of this training has ended: {error}", file=sys.__stderr__, flush=True)
                os._exit(1)
            copy_all(alike, list(map(Tensor.view_as, block.split([one.numel() for one in alike]), alike)))


_joined: list[ProcessGroup] = []


def current_group() -> ProcessGroup:
    return _joined[0] if _joined else ProcessGroup()


@contextmanager
def joined(rank: int, size: int, store: distributed.Store | None = None) -> Iterator[ProcessGroup]:
    """Without a store, the rendezvous is the one that torchrun's variables name."""
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_GPU_TIMEOUT)
    on_host: Any = distributed.new_group(backend="gloo", timeout=_HOST_TIMEOUT)
    _joined.append(group := ProcessGroup(rank, size, on_host))
    try:
        yield group
    finally:
        _joined.clear()
        if not group.is_broken:
            if rank == 0:
                group.next_job(None)
            distributed.destroy_process_group()
            # gloo's threads end only with the last reference to their group. One that still frees a tensor
            # while Python exits aborts the process.
            group.on_host = on_host = None


def open_rendezvous(size: int, *, on_one_machine: bool) -> tuple[distributed.Store, str]:
    """The store of rank 0, and the address at which the others find it."""
    server = socket.create_server((LOOPBACK if on_one_machine else "", 0))
    host, port = LOOPBACK if on_one_machine else socket.gethostname(), server.getsockname()[1]
    if on_one_machine:
        keep_to_loopback()
    store = distributed.TCPStore(
        host, port, size, True, _START_TIMEOUT, wait_for_workers=False, master_listen_fd=server.detach()
    )
    return store, f"{host}:{port}"


def find_rendezvous(address: str, size: int) -> distributed.Store:
    host, _, port = address.rpartition(":")
    if host == LOOPBACK:
        keep_to_loopback()
    return distributed.TCPStore(host, int(port), size, False, _START_TIMEOUT)


def keep_to_loopback() -> None:
    """torch's connections have no authentication, so they face the network only if they must."""
    for library in ("GLOO", "NCCL"):
        os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
