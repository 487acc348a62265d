"""What `rbnas doctor` finds out about this machine."""

import platform
from collections.abc import Iterator
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from robustbench_nas.core.version import VERSION
from robustbench_nas.data.datasets import data_folder
from robustbench_nas.runtime.devices import device_counts, hardware_name, pick_device
from robustbench_nas.testing.device import Check, run_checks

_MAX_DATA_ENTRIES = 20


def examine(device: str, data_dir: Path | None) -> tuple[dict[str, Any], Iterator[Check]]:
    """Checks this machine. Each check runs only when the caller reaches it."""
    place = pick_device(device)
    facts = {"format": 1, "versions": _versions(), "devices": _devices(), "data": _data(data_dir)}
    return facts | {"device": str(place)}, run_checks(place)


def _versions() -> dict[str, str]:
    versions = {"rbnas": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: version(name) for name in ("torchvision", "timm", "numpy")}
    return versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def _devices() -> dict[str, str]:
    counts = device_counts()
    names = [*(f"cuda:{index}" for index in range(counts["cuda"])), *["mps"] * counts["mps"], "cpu"]
    return {name: hardware_name(torch.device(name)) for name in names}


def _data(data_dir: Path | None) -> dict[str, Any]:
    folder = data_folder(data_dir)
    names = sorted(path.name for path in folder.glob("[!.]*"))
    more = ["..."] * (len(names) > _MAX_DATA_ENTRIES)
    return {"folder": str(folder), "holds": names[:_MAX_DATA_ENTRIES] + more}
