"""Choosing and naming the device that networks run on."""

import platform
import re
from itertools import chain
from pathlib import Path

import torch

from robustbench_nas.core.errors import InputError


def pick_device(name: str | torch.device | None) -> torch.device:
    """The device called `name`. For None or "auto", the first there is of CUDA, MPS and the CPU."""
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if not torch.cuda.is_available():
        counts["cuda"] = 0
    present = [kind for kind, count in counts.items() if count]
    text = "auto" if name is None else str(name).strip().lower()
    if text == "auto":
        return torch.device(present[0])
    match = re.fullmatch(r"(cuda|mps|cpu)(?::(0|[1-9][0-9]{0,2}))?", text)
    if not match:
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, mps, cuda or cuda:N.")
    if int(match[2] or 0) >= counts[match[1]]:
        raise InputError(f"This machine has no device {text!r}. Use auto or {' or '.join(present)}.")
    return torch.device(text)


def device_of(model: torch.nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU (MPS)"
    cpuinfo = Path("/proc/cpuinfo")
    if cpuinfo.exists() and (
        match := re.search(r"model name\s*:\s*(.+)", cpuinfo.read_text(encoding="utf-8"))
    ):
        return match[1].strip()
    return platform.processor() or platform.machine()
