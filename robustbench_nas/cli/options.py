"""Options and consoles that commands share."""

from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

Dataset = Annotated[str, typer.Option(help="A dataset's name, an image folder or an .npz file.")]
Eps = Annotated[str, typer.Option(help="The perturbation budget, such as 0.3 or 8/255.")]
Norm = Annotated[str, typer.Option(help="linf, l2 or l1.")]
DataDir = Annotated[
    Path | None,
    typer.Option(
        envvar="RBNAS_DATA_DIR", help="Where datasets are read from or saved.", show_default="~/.cache/rbnas"
    ),
]
Device = Annotated[
    str, typer.Option(help="auto (CUDA if there is one, else the CPU), cpu, mps, cuda or cuda:N.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a grid key, such as train.epochs=5. Repeatable."),
]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print the plan and a time estimate; run nothing.")]
Yes = Annotated[bool, typer.Option("--yes", help="Start a plan of many hours without asking.")]


def stdout() -> Console:
    # Names come from users, so none may be read as markup.
    return Console(markup=False, highlight=False, emoji=False)


def stderr() -> Console:
    return Console(markup=False, highlight=False, emoji=False, stderr=True)
