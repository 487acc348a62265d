"""Turning an exporter's failure into a message that names the model's own line."""

import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from traceback import FrameSummary

import torch
from torch import fx

from robustbench_nas.core.errors import InputError, first_sentence

_FRAME = re.compile(r'File "(.+)", line (\d+), in (.+)')
_OURS, _TORCH = str(Path(__file__).parent), str(Path(torch.__file__).parent)


@contextmanager
def explained(what: str, hint: str = "") -> Iterator[None]:
    """Any error in the block becomes an `InputError` that starts with `what`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        chain: list[BaseException] = [error]
        while chain[-1].__cause__:
            chain.append(chain[-1].__cause__)
        place = next(filter(None, map(_place_of_error, reversed(chain))), "")
        cause = f"{type(chain[-1]).__name__}: {first_sentence(chain[-1])}"
        raise InputError(f"{what}{place}. {cause} {hint or 'Nothing was written.'}") from error


def place_in(stack: Sequence[FrameSummary]) -> str:
    """The innermost line of the model in a stack that leads through an export; empty if there is none."""
    files = [frame.filename for frame in stack]
    calls = [index for index, file in enumerate(files) if file == str(Path(_OURS, "logits.py"))]
    lines = [frame for frame in (stack[calls[0] :] if calls else ()) if _is_models(frame.filename)]
    if not lines:
        return ""
    line = lines[-1]
    return f", at line {line.lineno} of {line.filename}" + (f" (`{line.line}`)" if line.line else "")


def place_of_node(node: fx.Node) -> str:
    """The layer and the line that a call of a traced graph came from."""
    frames = _FRAME.findall(node.meta.get("stack_trace") or "")
    line = place_in([FrameSummary(file, int(number), name) for file, number, name in frames])
    path, kind = [("", ""), *node.meta.get("nn_module_stack", {}).values()][-1]
    is_layer = path.startswith("model.")
    return (
        f", in its layer {path.removeprefix('model.')} ({kind.split('.')[-1]})" if is_layer else ""
    ) + line


def _place_of_error(error: BaseException) -> str:
    if line := place_in(traceback.extract_tb(error.__traceback__)):
        return line
    # A converter fails after the model has run, while it holds the node that it is working on.
    for frame, _ in reversed(list(traceback.walk_tb(error.__traceback__))):
        for value in frame.f_locals.values():
            if isinstance(value, fx.Node):
                return place_of_node(value)
    return ""


def _is_models(file: str) -> bool:
    is_pythons = file.startswith(sysconfig.get_path("stdlib")) and "-packages" not in file
    return not (
        is_pythons or any(map(Path(file).is_relative_to, (_OURS, _TORCH))) or "sympy" in Path(file).parts
    )
