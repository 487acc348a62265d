"""rbnas doctor."""

import json
import platform
from importlib.metadata import version
from pathlib import Path
from typing import Any

import typer

from robustbench_nas.cli.options import DataDir, Device, Json, stdout
from robustbench_nas.core.text import printable
from robustbench_nas.core.version import VERSION

_MAX_DATA_ENTRIES = 20


def doctor(device: Device = "auto", data_dir: DataDir = None, as_json: Json = False) -> None:
    """Show versions, devices and data, and check every op and speed switch against the CPU."""
    from robustbench_nas.cli.doctor_checks import run_checks
    from robustbench_nas.runtime.devices import pick_device

    def show(line: str) -> None:
        if not as_json:
            stdout().print(printable(line), soft_wrap=True)

    place = pick_device(device)
    versions, devices, data = _versions(), _devices(), _data(data_dir)
    show("Versions: " + ", ".join(f"{name} {number}" for name, number in versions.items()))
    show("Devices:  " + ", ".join(f"{name} ({hardware})" for name, hardware in devices.items()))
    show(f"Data:     {data['folder']} holds {', '.join(data['holds']) or 'nothing yet'}")
    show(f"\nChecking {place} against the CPU's plain float32. The last check compiles, which takes a while.")
    checks = []
    for check in run_checks(place):
        checks.append(check)
        show(f"  {check.state:<12}{check.kind + ' ' + check.name:<20} {check.detail}")
    failed = sum(check.state == "failed" for check in checks)
    show(f"\n{failed} of {len(checks)} checks failed." if failed else "\nNo check failed.")
    if as_json:
        facts = {"format": 1, "versions": versions, "devices": devices, "data": data, "device": str(place)}
        typer.echo(
            json.dumps({**facts, "checks": [c.model_dump() for c in checks], "ok": not failed}, indent=2)
        )
    if failed:
        raise typer.Exit(1)


def _versions() -> dict[str, str]:
    import torch

    versions = {"rbnas": VERSION, "python": platform.python_version(), "torch": str(torch.__version__)}
    versions |= {name: version(name) for name in ("torchvision", "timm", "numpy")}
    return versions | ({"cuda": torch.version.cuda} if torch.version.cuda else {})


def _devices() -> dict[str, str]:
    import torch

    from robustbench_nas.runtime.devices import device_counts, hardware_name

    counts = device_counts()
    names = [*(f"cuda:{index}" for index in range(counts["cuda"])), *["mps"] * counts["mps"], "cpu"]
    return {name: hardware_name(torch.device(name)) for name in names}


def _data(data_dir: Path | None) -> dict[str, Any]:
    from robustbench_nas.data.datasets import data_folder

    folder = data_folder(data_dir)
    names = sorted(path.name for path in folder.glob("[!.]*"))
    more = ["..."] * (len(names) > _MAX_DATA_ENTRIES)
    return {"folder": str(folder), "holds": names[:_MAX_DATA_ENTRIES] + more}
