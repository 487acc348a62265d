"""The state from which an interrupted stage goes on."""

import io
import logging
import time
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.versions import CHECKPOINT_FORMAT, checkpoint_state

log = logging.getLogger("robustbench_nas")


class Checkpoints:
    """It saves at most every `interval` seconds, so that writing doesn't outweigh very short epochs."""

    def __init__(self, path: Path, interval: float = 2.0, made_from: Mapping[str, str] | None = None) -> None:
        self.path, self.interval, self.made_from = path, interval, dict(made_from or {})
        self._started = time.monotonic()
        self._next_save = self._started
        self._earlier = 0.0

    def seconds(self) -> float:
        """Time spent so far, earlier attempts included."""
        return self._earlier + time.monotonic() - self._started

    def leave_out_warm_up(self) -> None:
        """Count this attempt from now. Loading and checks would burden a worker's first stage."""
        self._started = time.monotonic()

    def restore(self) -> dict[str, Any] | None:
        """The saved state, or None if there is none or it is damaged or outdated."""
        if not self.path.exists():
            return None
        try:
            # The checksums are tested here, because torch.load skips them.
            with zipfile.ZipFile(self.path) as archive:
                if damaged := archive.testzip():
                    raise zipfile.BadZipFile(f"bad checksum for {damaged}")
            saved = torch.load(self.path, map_location="cpu", weights_only=True)
        except (zipfile.BadZipFile, RuntimeError, EOFError) as error:
            log.warning("The checkpoint is damaged (%s); starting this stage again.", error)
            return None
        state = checkpoint_state(saved, self.path)
        if saved.get("made_from", self.made_from) != self.made_from:
            log.warning("The network has since changed; starting this stage again.")
            return None
        self._earlier = saved["seconds"]
        return state

    def due(self) -> bool:
        return time.monotonic() >= self._next_save

    def save(self, state: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        saved = {
            "format": CHECKPOINT_FORMAT,
            "seconds": self.seconds(),
            "made_from": self.made_from,
            "state": state,
        }
        torch.save(saved, buffer)
        write_atomically(self.path, buffer.getvalue())
        self._next_save = time.monotonic() + self.interval
