"""The processes that share a training. The first leads. If one of them ends, all do."""

import io
import os
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
from torch import Tensor, distributed

_PATIENCE = timedelta(days=7)  # The others wait for as long as the leader plans, rehearses or saves.
_PATIENCE_AT_START = timedelta(minutes=15)
LOOPBACK = "127.0.0.1"


class ElsewhereError(RuntimeError):
    """Another process has met an error in work that the team does together."""


@dataclass
class Team:
    rank: int = 0
    size: int = 1
    is_out_of_step: bool = False
    """After an error in the middle of an epoch, the others wait for a message of another kind."""

    def tell(self, message: dict[str, Any] | None) -> None:
        """From the leader to the others. It may hold what `torch.load` reads with `weights_only`."""
        if self.size > 1 and not self.is_out_of_step:
            torch.save(message, buffer := io.BytesIO())
            self._call(distributed.broadcast, torch.tensor([buffer.tell()]), 0)
            self._call(distributed.broadcast, torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8), 0)

    def hear(self) -> dict[str, Any] | None:
        self._call(distributed.broadcast, length := torch.tensor([0]), 0)
        content = bytearray(int(length))
        self._call(distributed.broadcast, torch.frombuffer(content, dtype=torch.uint8), 0)
        return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)

    def add_up(self, tensor: Tensor) -> None:
        """Every process ends with the sum."""
        if self.size > 1:
            self._call(distributed.all_reduce, tensor)

    @contextmanager
    def in_step(self) -> Iterator[None]:
        self.is_out_of_step = self.size > 1
        yield
        self.is_out_of_step = False

    @contextmanager
    def together(self) -> Iterator[None]:
        """All run this block, `gather` equally often and exchange nothing else. An error ends it in all."""
        with self.in_step():
            try:
                yield
                self._ask_for_errors()
            except Exception as error:
                if not isinstance(error, ElsewhereError):
                    self.add_up(torch.ones(1))  # This answers the others' next question.
                self.is_out_of_step = False
                raise

    def gather(self, own: Tensor) -> Tensor:
        """Each process gives zeros where it has no values, and gets the values of all."""
        self._ask_for_errors()
        self.add_up(own)
        return own

    def _ask_for_errors(self) -> None:
        if self.size > 1:
            self.add_up(errors := torch.zeros(1))
            if errors:
                raise ElsewhereError("another process of this training met an error, and printed it")

    def _call(self, collective: Callable[..., object], *arguments: object) -> None:
        try:
            collective(*arguments)
        except RuntimeError as error:
            # This is no fault of the stage, which must go on from its checkpoint as after a kill.
            print(f"Another process of this training has ended: {error}", file=sys.__stderr__, flush=True)
            os._exit(1)


_joined: list[Team] = []


def current_team() -> Team:
    return _joined[0] if _joined else Team()


@contextmanager
def joined(rank: int, size: int, store: distributed.Store | None = None) -> Iterator[Team]:
    """Without a store, the processes meet where torchrun's variables say. The leader dismisses the others."""
    has_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
    backend = "cpu:gloo,cuda:nccl" if has_nccl else "gloo"
    distributed.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_PATIENCE)
    _joined.append(team := Team(rank, size))
    try:
        yield team
    finally:
        _joined.clear()
        if rank == 0:
            team.tell(None)
        if not team.is_out_of_step:
            distributed.destroy_process_group()


def open_meeting(size: int, *, on_one_machine: bool) -> tuple[distributed.Store, str]:
    """The leader's store, and the address at which the others find it."""
    server = socket.create_server((LOOPBACK if on_one_machine else "", 0))
    host, port = LOOPBACK if on_one_machine else socket.gethostname(), server.getsockname()[1]
    _keep_to_loopback(host)
    store = distributed.TCPStore(
        host, port, size, True, _PATIENCE_AT_START, wait_for_workers=False, master_listen_fd=server.detach()
    )
    return store, f"{host}:{port}"


def go_to_meeting(address: str, size: int) -> distributed.Store:
    host, _, port = address.rpartition(":")
    _keep_to_loopback(host)
    return distributed.TCPStore(host, int(port), size, False, _PATIENCE_AT_START)


def _keep_to_loopback(host: str) -> None:
    """torch's connections have no authentication, so they face the network only if they must."""
    if host == LOOPBACK:
        for library in ("GLOO", "NCCL"):
            os.environ.setdefault(f"{library}_SOCKET_IFNAME", socket.if_indextoname(1))
