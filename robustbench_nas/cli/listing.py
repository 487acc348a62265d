"""rbnas list."""

import json
from typing import Annotated

import typer

from robustbench_nas.cli.options import Json, stdout
from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.shipped import built_in_grids
from robustbench_nas.core.text import printable
from robustbench_nas.plugins.registry import BUILT_IN, KINDS, available


def list_names(
    kind: Annotated[str | None, typer.Argument(help=f"{', '.join(KINDS)} or grids. By default, all.")] = None,
    as_json: Json = False,
) -> None:
    """List the installed plugins and the built-in grids."""
    listing: dict[str, list[dict[str, str]]] = {
        group: [
            {"name": name, "provider": plugin.provider}
            for name, providers in available(group).items()
            for plugin in providers
        ]
        for group in KINDS
    }
    listing["grids"] = [{"name": name, "provider": BUILT_IN} for name in built_in_grids()]
    if kind is not None:
        if kind not in listing:
            raise InputError(f"There is no list of {kind!r}. {suggest(kind, listing)}")
        listing = {kind: listing[kind]}
    if as_json:
        print(json.dumps(listing, indent=2))
        return
    console = stdout()
    for group, entries in listing.items():
        console.print(group, style="bold")
        for entry in entries:
            origin = "" if entry["provider"] == BUILT_IN else f"  (from {entry['provider']})"
            console.print(printable(f"  {entry['name']}{origin}"))
