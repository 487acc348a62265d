"""How a user names an ONNX file as a model."""

import re
from pathlib import Path
from typing import NamedTuple

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import user_path
from robustbench_nas.plugins.components import names_a_plugin

_NAME = re.compile(r"(?P<file>.+\.onnx)(?P<options>:[^/\\]*)?", re.IGNORECASE | re.DOTALL)


class OnnxName(NamedTuple):
    """`FILE.onnx[:order=chw|hwc][,shape=CxHxW]`. The options say what the file leaves open."""

    file: Path
    order: str | None = None
    shape: tuple[int, int, int] | None = None


def names_onnx(text: str) -> bool:
    """A plugin's option may end in .onnx too."""
    return _NAME.fullmatch(text) is not None and not names_a_plugin("models", text)


def onnx_name(text: str) -> OnnxName:
    parts = _NAME.fullmatch(text)
    assert parts
    name = OnnxName(user_path(parts["file"]))
    for option in filter(None, map(str.strip, re.split("[:,]", parts["options"] or ""))):
        if order := re.fullmatch(r"order=(chw|hwc)", option):
            name = name._replace(order=order[1])
        elif sizes := re.fullmatch(r"shape=([1-9]\d*)x([1-9]\d*)x([1-9]\d*)", option):
            name = name._replace(shape=(int(sizes[1]), int(sizes[2]), int(sizes[3])))
        else:
            raise InputError(
                f"An ONNX file takes the options order=chw, order=hwc and shape=CxHxW, not {option!r}."
            )
    return name
