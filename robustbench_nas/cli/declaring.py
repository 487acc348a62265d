"""Making a command of a function, whose options may come in groups."""

import inspect
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import wraps
from typing import Any

import typer
from typer.core import TyperCommand

from robustbench_nas.core.errors import InputError


class _OneValueEach(TyperCommand):
    """Refuses a flag that is given twice, where the second would silently replace the first."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise InputError(f"{option.opts[0]} is given {count} times, but takes one value. Keep one.")
        return super().parse_args(ctx, args)


def add_command(app: typer.Typer, function: Callable[..., None], name: str | None = None) -> None:
    """Adds a command. A parameter whose type is a dataclass stands for one option for each field."""
    own = inspect.signature(function).parameters
    groups: dict[str, Any] = {key: one.annotation for key, one in own.items() if is_dataclass(one.annotation)}

    @wraps(function)
    def command(**given: Any) -> None:
        made = {
            key: group(**{one.name: given.pop(one.name) for one in fields(group)})
            for key, group in groups.items()
        }
        function(**given, **made)

    parts = (
        inspect.signature(groups[key]).parameters.values() if key in groups else [own[key]] for key in own
    )
    flat = [one.replace(kind=one.KEYWORD_ONLY) for part in parts for one in part]
    vars(command)["__signature__"] = inspect.Signature(flat)
    command.__annotations__ = {one.name: one.annotation for one in flat}
    app.command(name, cls=_OneValueEach)(command)
