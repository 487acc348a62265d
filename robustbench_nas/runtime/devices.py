"""Choosing, naming and looking after the device that networks run on."""

import gc
import logging
import os
import platform
import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache
from itertools import chain
from pathlib import Path

import torch

from robustbench_nas.core.errors import InputError

_warn_once = cache(logging.getLogger("robustbench_nas").warning)
_LEAST_FREE = 0.1
_CPUINFO = Path("/proc/cpuinfo")


def device_counts() -> dict[str, int]:
    """How many devices of each kind torch can use."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return {"cuda": gpus, "mps": int(torch.backends.mps.is_available()), "cpu": 1}


def pick_device(name: str | torch.device | None) -> torch.device:
    """The device called `name`. None or "auto" is CUDA if torch can use it, and else the CPU."""
    counts = device_counts()
    text = "auto" if name is None else str(name).strip().lower()
    if text == "auto":
        return torch.device("cuda") if counts["cuda"] else _cpu_for_want_of_cuda(bool(counts["mps"]))
    match = re.fullmatch(r"(cuda|mps|cpu)(?::(0|[1-9][0-9]{0,2}))?", text)
    if not match:
        raise InputError(f"Unknown device {name!r}. Use auto, cpu, mps, cuda or cuda:N.")
    if int(match[2] or 0) >= counts[match[1]]:
        why = f": {_why_no_cuda()}" if match[1] == "cuda" and not counts["cuda"] else ""
        present = " or ".join(kind for kind, count in counts.items() if count)
        raise InputError(f"This machine has no device {text!r}{why}. Use auto or {present}.")
    return torch.device(text)


def _cpu_for_want_of_cuda(has_mps: bool) -> torch.device:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible in ("", "-1"):  # The user has hidden the GPUs on purpose.
        return torch.device("cpu")
    if os.environ.get("SLURM_GPUS_ON_NODE", "0") != "0":
        raise InputError(
            f"This Slurm job has a GPU, but {_why_no_cuda()}. Install a torch that fits the node's driver, "
            "or add --device cpu to leave the GPU idle."
        )
    if visible or _has_nvidia_gpu():
        _warn_once(f"Computing on the CPU: this machine seems to have a GPU, but {_why_no_cuda()}.")
    elif has_mps:
        _warn_once(
            "Computing on the CPU. To try the Apple GPU, on which rbnas is untested, add --device mps."
        )
    return torch.device("cpu")


def _has_nvidia_gpu() -> bool:
    return any(Path("/dev").glob("nvidia[0-9]*")) or shutil.which("nvidia-smi.exe") is not None


def _why_no_cuda() -> str:
    if not torch.backends.cuda.is_built():
        return f"torch {torch.__version__} was built without CUDA"
    return f"torch {torch.__version__} finds no GPU whose driver it can use"


def selected(device: torch.device) -> AbstractContextManager[object]:
    """Make `device` the one that plain "cuda" means, so that nothing lands on the first GPU by default."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


@contextmanager
def autotuned(device: torch.device) -> Iterator[None]:
    """Let cuDNN time its algorithms for each new shape. That pays only where the same shapes recur."""
    cudnn, before = torch.backends.cudnn, torch.backends.cudnn.benchmark
    # The fastest algorithm differs from run to run, which defeats a request for repeatable results.
    repeatable = cudnn.deterministic or torch.are_deterministic_algorithms_enabled()
    cudnn.benchmark = before or (device.type == "cuda" and not repeatable)
    try:
        yield
    finally:
        cudnn.benchmark = before


def free_memory(device: torch.device) -> None:
    """Give the GPU memory that this process no longer uses back, for other processes to take."""
    if device.type != "cpu":
        gc.collect()
        torch.get_device_module(device.type).empty_cache()


def why_unfit(device: torch.device) -> str | None:
    """What keeps a GPU from taking work, if anything does."""
    try:
        x = torch.ones(2, 2, 4, 4, device=device)
        (torch.conv2d(x, x[:, :, :3, :3]) @ x[:, :, :2, :2]).sum().item()
    except RuntimeError as error:
        return str(error).splitlines()[0]
    return why_full(device)


def why_full(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    free, total = torch.cuda.mem_get_info(device)
    return (
        f"only {free / 1e9:.1f} of its {total / 1e9:.0f} GB are free" if free < _LEAST_FREE * total else None
    )


def still_works(device: torch.device) -> bool:
    """After some CUDA errors, such as an illegal memory access, every later call in the process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


def device_of(model: torch.nn.Module) -> torch.device:
    return next(chain(model.parameters(), model.buffers()), torch.empty(0)).device


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    if device.type == "mps":
        return "Apple GPU (MPS)"
    named = _CPUINFO.exists() and _processor_name(_CPUINFO.read_text(encoding="utf-8"))
    return named or platform.processor() or platform.machine()


def _processor_name(cpuinfo: str) -> str:
    fields = dict(re.findall(r"^(model name|cpu family|model|flags)\s*: (.+)$", cpuinfo, re.MULTILINE))
    name = fields.get("model name", "").strip()
    # Virtual machines give one name, such as "AMD EPYC", to generations whose speeds differ severalfold.
    if name and "hypervisor" in fields.get("flags", "").split():
        return f"{name} (family {fields['cpu family']}, model {fields['model']})"
    return name
