"""Writes the manual's reference from the code: python -m docs.make_reference"""

import ast
import inspect
import json
import re
import textwrap
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import typer
from pydantic import BaseModel

import robustbench_nas as rb
from robustbench_nas.cli.main import app
from robustbench_nas.core.caveats import Code
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.grids.schema import Block, GridHead, Setup, TableHead
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.training.settings import LoopSettings, TrainSettings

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


def grid_keys() -> str:
    parts = [
        _MADE,
        "# Grid keys",
        "[Grids](../grids.md) says where a key may stand. `--set KEY=VALUE` changes any.",
    ]
    chosen = (
        "rbnas [chooses](../training.md#what-rbnas-chooses) many of these for the task. The defaults below "
        'hold for the others, and for all with `defaults = "fixed"`. A share of the training moves when '
        '`epochs` changes: write epoch 100 of 110 as `"100/110"`.'
    )
    sections: list[tuple[str, str, list[type[BaseModel]]]] = [
        ("What to cross", "", [Setup, Block]),
        ("At the top only", "`extends` starts from all of a built-in grid but its tables.", [GridHead]),
        ("In a table", "", [TableHead]),
        ("`[network]`", "The size of a network that is built from cells.", [NetworkSize]),
        ("`[train]` and `[search]`", chosen, [LoopSettings]),
        ("`[train]` only", "", [TrainSettings]),
        ("`[search]` only", "", [SearchSettings]),
    ]
    for title, introduction, models in sections:
        rows = (row for model in models for row in _keys_of(model))
        parts += [f"## {title}", introduction, _table(("Key", "Default", "Meaning"), rows)]
    return _page(parts)


def _keys_of(model: type[BaseModel]) -> Iterator[tuple[str, ...]]:
    """A key's meaning is its field's docstring."""
    (definition,) = ast.parse(inspect.getsource(model)).body
    for node, after in pairwise([*definition.body, None]):  # type: ignore[attr-defined]
        if isinstance(node, ast.AnnAssign) and (key := ast.unparse(node.target)) not in (
            "search",
            "network",
            "train",
        ):
            if not isinstance(after, ast.Expr):
                raise ValueError(f"{model.__name__}.{key} needs a docstring.")
            field = model.model_fields[key]
            is_plain = isinstance(field.default, int | float | str | tuple) and field.default != ()
            default = (
                "required" if field.is_required() else f"`{json.dumps(field.default)}`" if is_plain else ""
            )
            yield f"`{key}`", default, " ".join(ast.literal_eval(after.value).split())


def python() -> str:
    parts = [
        _MADE,
        "# Python calls",
        "`import robustbench_nas as rb`. The examples use a small `model`, `images` and `labels`.",
    ]
    for name in sorted(rb.__all__, key=lambda name: (name[0].isupper(), name)):
        public = getattr(rb, name)
        text, prompt, example = inspect.cleandoc(public.__doc__).partition(">>>")
        parts += [f"## rb.{name}", _call(name, public) if inspect.isfunction(public) else "", text.strip()]
        parts.append(f"```pycon\n{prompt}{example}\n```" if example else "")
    return _page(parts)


def _call(name: str, function: Any) -> str:
    signature = inspect.signature(function)
    plain = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    call = f"rb.{name}{inspect.Signature(plain)}"
    return f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"


def _spelling(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        return f"`{(parameter.metavar or parameter.name).upper()}`"
    return ", ".join(f"`{flag}`" for flag in (*parameter.opts, *parameter.secondary_opts))


def _meaning(parameter: Any) -> str:
    default = parameter.default
    is_told = (
        isinstance(default, int | float | str | Path) and not isinstance(default, bool) and default != ""
    )
    shown = getattr(parameter, "show_default", None)
    told = f" Default: {shown}." if isinstance(shown, str) else f" Default: `{default}`." if is_told else ""
    return _as_text(parameter.help or "") + told


def _as_text(text: str) -> str:
    return re.sub(r"[*<|]", r"\\\g<0>", text)


def _table(titles: tuple[str, ...], rows: Iterable[tuple[str, ...]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (titles, ["---"] * len(titles), *rows))


def _page(parts: list[str]) -> str:
    return "\n\n".join(filter(None, parts)) + "\n"


PAGES = {"warnings.md": warnings, "commands.md": commands, "grid-keys.md": grid_keys, "python.md": python}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (FOLDER / name).write_text(make(), encoding="utf-8")
