"""Reading the `Genotype(...)` text of DARTS's code, without running it."""

import ast
import re
from typing import Any

from robustbench_nas.core.errors import InputError

_FIELDS = ("normal", "normal_concat", "reduce", "reduce_concat")
_LONGEST_RANGE = 100


def darts_fields(text: str) -> dict[str, Any]:
    """The arguments of the one call in `text`. What surrounds it, such as a log's date, is ignored."""
    text = re.sub("#.*", "", text)
    starts = [found.start() for found in re.finditer(r"\bGenotype\s*\(", text)]
    if len(starts) != 1:
        raise InputError(f"it must hold one Genotype(...), and has {len(starts)}. A # starts a comment.")
    try:
        call = ast.parse(_up_to_closing_bracket(text[starts[0] :]), mode="eval").body
        assert isinstance(call, ast.Call)
        given = [*zip(_FIELDS[: len(call.args)], call.args, strict=True)]
        given += [(str(keyword.arg), keyword.value) for keyword in call.keywords]
        fields = {name: _value(node) for name, node in given}
    except (SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        raise InputError(
            "its Genotype(...) must be whole, and hold only lists such as [('sep_conv_3x3', 0), ...] "
            "and range(2, 6), with plain quotes."
        ) from None
    if len(fields) < len(given) or fields.keys() != set(_FIELDS):
        raise InputError(f"its Genotype(...) needs {', '.join(_FIELDS)}, each once.")
    return fields


def _up_to_closing_bracket(text: str) -> str:
    depth = 0
    for bracket in re.finditer("[()]", text):
        depth += 1 if bracket[0] == "(" else -1
        if not depth:
            return text[: bracket.end()]
    raise ValueError


def _value(node: ast.expr) -> Any:
    match node:
        case ast.Call(func=ast.Name(id="range"), keywords=[]):
            return list(range(*map(ast.literal_eval, node.args))[:_LONGEST_RANGE])
        case ast.Call(func=ast.Name(id="list"), args=[inner], keywords=[]):
            return _value(inner)
    return ast.literal_eval(node)
