"""Running an ONNX file with onnxruntime, which says what the file means."""

from importlib.util import find_spec
from typing import Any

import torch

from robustbench_nas.core.errors import InputError

_ONLY_FATAL = 4


def require_extra(*packages: str) -> None:
    if not all(map(find_spec, packages)):
        raise InputError('ONNX needs an extra. In the rbnas checkout, run: pip install ".[onnx]"')


def open_session(content: bytes) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _ONLY_FATAL
    return onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
