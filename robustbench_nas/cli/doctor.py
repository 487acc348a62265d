"""rbnas doctor."""

import json

import typer

from robustbench_nas.cli.options import Json, Machine, stdout
from robustbench_nas.core.text import printable


def doctor(machine: Machine, as_json: Json = False) -> None:
    """Show versions, devices and data, and check every op and speed switch against the CPU."""
    from robustbench_nas.api.doctor import examine

    def show(line: str) -> None:
        if not as_json:
            stdout().print(printable(line), soft_wrap=True)

    facts, running = examine(machine.device, machine.data_dir)
    versions, devices, data, place = (facts[key] for key in ("versions", "devices", "data", "device"))
    show("Versions: " + ", ".join(f"{name} {number}" for name, number in versions.items()))
    show("Devices:  " + ", ".join(f"{name} ({hardware})" for name, hardware in devices.items()))
    show(f"Data:     {data['folder']} holds {', '.join(data['holds']) or 'nothing yet'}")
    show(f"\nChecking {place} against the CPU's plain float32. The last check compiles, which takes a while.")
    checks = []
    for check in running:
        checks.append(check)
        show(f"  {check.state:<12}{check.kind + ' ' + check.name:<20} {check.detail}")
    failed = sum(check.state == "failed" for check in checks)
    show(f"\n{failed} of {len(checks)} checks failed." if failed else "\nNo check failed.")
    if as_json:
        typer.echo(
            json.dumps({**facts, "checks": [c.model_dump() for c in checks], "ok": not failed}, indent=2)
        )
    if failed:
        raise typer.Exit(1)
