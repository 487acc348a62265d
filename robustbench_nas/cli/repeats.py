"""Refusing a flag that is given twice, where the second would silently replace the first."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from robustbench_nas.core.errors import InputError


class OneValueEach(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for option, count in Counter(given).items():
            if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                raise InputError(f"{option.opts[0]} is given {count} times, but takes one value. Keep one.")
        return super().parse_args(ctx, args)
