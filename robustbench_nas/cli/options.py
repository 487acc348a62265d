"""Options and consoles that commands share."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

DataDir = Annotated[
    Path | None,
    typer.Option(
        envvar="RBNAS_DATA_DIR", help="Where datasets are read from or saved.", show_default="~/.cache/rbnas"
    ),
]
Device = Annotated[str, typer.Option(help="auto, cpu, mps, cuda or cuda:N.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]


def stdout() -> Console:
    # Names come from users, so none may be read as markup.
    return Console(markup=False, highlight=False, emoji=False)


def stderr() -> Console:
    return Console(markup=False, highlight=False, emoji=False, stderr=True)
