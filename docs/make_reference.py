"""Writes the manual's reference from the code: python -m docs.make_reference"""

import inspect
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import typer

from robustbench_nas.cli.main import app
from robustbench_nas.core.caveats import Code

FOLDER = Path(__file__).with_name("reference")
_MADE = "<!-- python -m docs.make_reference writes this page. -->"


def warnings() -> str:
    parts = [
        _MADE,
        "# Warnings",
        "A warning is a reason to doubt a figure. Its code never changes, and its message gives the details.",
    ]
    # In the catalogue a comment starts each topic, and each code has a docstring.
    for comment, entries in re.findall(r"((?:    # .*\n)+)((?:    [^#].*\n)+)", inspect.getsource(Code)):
        title, _, introduction = " ".join(comment.replace("#", "").split()).partition(". ")
        codes = re.findall(r'(\w+) = auto\(\)\s+"""(.*?)"""', entries, re.DOTALL)
        rows = ((f"`{Code[name]}`", " ".join(when.split())) for name, when in codes)
        parts += [f"## {title.rstrip('.')}", introduction, _table(("Code", "When"), rows)]
    return _page(parts)


def commands() -> str:
    parts = [_MADE, "# Commands", "`rbnas COMMAND --help` shows the same."]
    group: Any = typer.main.get_command(app)
    for name, command in group.commands.items():
        shown = [parameter for parameter in command.params if not parameter.hidden]
        rows = ((_spelling(parameter), _meaning(parameter)) for parameter in shown)
        parts += [f"## rbnas {name}", _as_text(inspect.cleandoc(command.help))]
        parts.append(_table(("Argument", "Meaning"), rows))
    return _page(parts)


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"`{(parameter.metavar or parameter.name).upper()}`"
    return ", ".join(f"`{flag}`" for flag in (*parameter.opts, *parameter.secondary_opts))


def _meaning(parameter: Any) -> str:
    default = parameter.default
    is_told = (
        isinstance(default, int | float | str | Path) and not isinstance(default, bool) and default != ""
    )
    return _as_text(parameter.help or "") + (f" Default: `{default}`." if is_told else "")


def _as_text(text: str) -> str:
    return re.sub(r"[*<|]", r"\\\g<0>", text)


def _table(titles: tuple[str, str], rows: Iterable[tuple[str, str]]) -> str:
    return "\n".join(f"| {left} | {right} |" for left, right in (titles, ("---", "---"), *rows))


def _page(parts: list[str]) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"


PAGES = {"warnings.md": warnings, "commands.md": commands}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (FOLDER / name).write_text(make(), encoding="utf-8")
