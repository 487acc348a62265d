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
from robustbench_nas import methods
from robustbench_nas.cli.main import app
from robustbench_nas.core.genotype import NetworkSize
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.grids.schema import Block, FileKeys, GridHead, LayerKeys, Setup, TableHead, TableKeys
from robustbench_nas.searching.settings import SearchSettings
from robustbench_nas.training.settings import LoopSettings, TrainSettings

FOLDER = Path(__file__).with_name("reference")
_MADE = "<!-- python -m docs.make_reference writes this page. -->"
_GRID_WORDS = """\
A grid is a TOML file that says which networks, defenses, attacks and seeds to combine.
[Grids](../grids.md) has examples, and says where in the file a key may stand. `--set KEY=VALUE` changes a key
for one command. The tables below use these words:

- A **stage** is one unit of work, such as a search, a training or one attack on one model. Its result is
  stored and reused.
- A **trial** is one network that a search tries. Its **reward** is a score from 0 to 1, which guides the
  search.
- A **cell** is a small graph that a network repeats, with an **op**, such as a convolution, on each edge. A
  **genotype** describes the network that a search found. "The paper" is [ABanditNAS](../method.md).
- **Held-out images** are training images that are kept out of the training, to judge it without the test set.
- A **profile** is a named variant of a grid, such as a quick one for a laptop. `--profile NAME` selects it.
- A **sweep** repeats a table's rows for several numbers. Each number in turn replaces `{x}` in their values.\
"""
_SECTIONS = ("search", "network", "train")
_NEVER_BUILT = (FileKeys, LayerKeys, TableKeys)
"""Their keys are optional, though the fields have no defaults."""
_SHOWN_DEFAULTS = {"space": '`"residual"` or `"edges"`'}
"""For a key whose field's default is not what a user gets."""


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
    chosen = (
        "These keys may stand in `[train]`, for the training of the models that are evaluated, and in "
        "`[search]`, for the training of a search's trials. Each section has its own values.\n\n"
        "rbnas [chooses](../training.md#what-rbnas-chooses) many keys of both sections for the task, and "
        "prints its choices. The defaults on this page hold for the other keys, and for all with "
        '`defaults = "fixed"`. A share of the training moves when `epochs` changes: write epoch 100 of 110 '
        'as `"100/110"`.'
    )
    apart = "`batch_size` and `held_out` exist in both sections, with different defaults."
    size = "The size of the final network, if it is built from cells."
    loop, train, search = _keys_of(LoopSettings), _keys_of(TrainSettings), _keys_of(SearchSettings)
    differing = {key: row for key, row in loop.items() if key in train or key in search}
    sections = [
        ("What to cross", "", _keys_of(Setup, Block)),
        ("At the top only", "", _keys_of(GridHead, FileKeys, LayerKeys)),
        ("In a table", "These keys stand under `[tables.NAME]`.", _keys_of(TableHead, TableKeys)),
        ("`[network]`", size, _keys_of(NetworkSize)),
        ("`[train]` and `[search]`", chosen, {key: row for key, row in loop.items() if key not in differing}),
        ("`[train]` only", apart, differing | train),
        ("`[search]` only", f"[Searching](../searching.md) explains these. {apart}", differing | search),
    ]
    parts = [_MADE, "# Grid keys", _GRID_WORDS]
    for title, introduction, keys in sections:
        parts += [f"## {title}", introduction, _table(("Key", "Default", "Meaning"), keys.values())]
    return _page(parts)


def _keys_of(*models: type[BaseModel]) -> dict[str, tuple[str, ...]]:
    """Each key's row. Its meaning is its field's docstring."""
    rows: dict[str, tuple[str, ...]] = {}
    for model in models:
        for key, meaning in _fields(model):
            if key in _SECTIONS:
                continue
            if not meaning:
                raise ValueError(f"{model.__name__}.{key} needs a docstring.")
            rows[key] = f"`{key}`", _SHOWN_DEFAULTS.get(key) or _default(model, key), meaning
    return rows


def _default(model: type[BaseModel], key: str) -> str:
    field = model.model_fields[key]
    if field.is_required():
        return "" if model in _NEVER_BUILT else "required"
    is_plain = isinstance(field.default, int | float | str | tuple) and field.default != ()
    return f"`{json.dumps(field.default)}`" if is_plain else ""


def _fields(owner: type) -> Iterator[tuple[str, str]]:
    """The fields that a class itself declares, each with its docstring on one line."""
    (definition,) = ast.parse(inspect.getsource(owner)).body
    for node, after in pairwise([*definition.body, None]):  # type: ignore[attr-defined]
        if isinstance(node, ast.AnnAssign):
            text = ast.literal_eval(after.value) if isinstance(after, ast.Expr) else ""
            yield ast.unparse(node.target), " ".join(text.split())


_SHOWN = {
    rb.Threat: ["sample", "project", "step", "allows", "check"],
    rb.ThreatModel: [
        *("parse", "smoothed", "budget", "with_eps", "default_step"),
        *("size", "steepest", "step", "project", "sample", "allows"),
    ],
}
"""These classes have further methods, which only rbnas calls."""


def _methods(owner: type) -> Iterator[tuple[str, str]]:
    """The public methods and properties that a class itself defines, each with its docstring's prose."""
    for name, member in vars(owner).items():
        if name not in _SHOWN.get(owner, [name]) or name.startswith("_"):
            continue
        if not (inspect.isroutine(member) or isinstance(member, property)):
            continue
        if isinstance(member, property):
            spelling = name
        else:
            prefix = f"rb.{owner.__name__}." if isinstance(member, classmethod) else ""
            spelling = f"{prefix}{name}{_plain_signature(getattr(owner, name))}"
        yield spelling, " ".join((member.__doc__ or "").partition(">>>")[0].split())


def python() -> str:
    parts = [
        _MADE,
        "# Python calls",
        "`import robustbench_nas as rb`. The examples assume these variables:",
        "- `model` is a small classifier, and `images` and `labels` are tensors of 40 digits of 8 x 8 pixels."
        "\n- `run_folder` is the folder of a finished run, and `report` is `rb.load_report(run_folder)`."
        "\n- `model_file` is the path of a model that rbnas trained, such as `rbnas train` prints.",
    ]
    members = {
        "Evaluation": ("Field", _fields),
        "Report": ("Method", _methods),
        "Threat": ("Method", _methods),
        "ThreatModel": ("Method or property", _methods),
    }
    for name in sorted(rb.__all__, key=lambda name: (name[0].isupper(), name)):
        public = getattr(rb, name)
        text, prompt, example = inspect.cleandoc(public.__doc__).partition(">>>")
        parts += [f"## rb.{name}", _call(name, public) if inspect.isfunction(public) else "", text.strip()]
        if name in members:
            title, find = members[name]
            parts.append(_table((title, "Meaning"), ((f"`{key}`", meaning) for key, meaning in find(public))))
        parts.append(f"```pycon\n{prompt}{example}\n```" if example else "")
    parts.append("## methods\n\n`from robustbench_nas import methods`")
    for name in methods.__all__:
        public = getattr(methods, name)
        call = _call(name, public, "methods") if inspect.isfunction(public) else ""
        parts += [f"### methods.{name}", call, inspect.cleandoc(public.__doc__)]
    return _page(parts)


def _call(name: str, function: Any, module: str = "rb") -> str:
    call = f"{module}.{name}{_plain_signature(function)}"
    return f"```text\n{textwrap.fill(call, 100, subsequent_indent='    ')}\n```"


def _plain_signature(function: Any) -> inspect.Signature:
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([one.replace(annotation=one.empty) for one in parameters if one.name != "self"])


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
