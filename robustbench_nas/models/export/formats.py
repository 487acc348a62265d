"""A traced program as the bytes of a file, with a function that is made from those bytes alone."""

import io
from collections.abc import Callable

import torch
from torch import Tensor
from torch.export import ExportedProgram

from robustbench_nas.models.export.portable import graphs_of, make_portable
from robustbench_nas.models.io.onnx_runtime import open_session, require_extra

Converted = tuple[bytes, Callable[[Tensor], Tensor]]


def _as_pt2(program: ExportedProgram) -> Converted:
    make_portable(program)
    for module in graphs_of(program):
        for node in module.graph.nodes:
            node.meta.pop("stack_trace", None)  # Its paths would tell a reviewer who the author is.
    torch.export.save(program, buffer := io.BytesIO())
    return buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module()


def _as_onnx(program: ExportedProgram) -> Converted:
    require_extra("onnxscript", "onnxruntime")
    from onnx_ir.passes.common import ClearMetadataAndDocStringPass

    converted = torch.onnx.export(program, input_names=["images"], output_names=["logits"], verbose=False)
    assert converted is not None
    ClearMetadataAndDocStringPass()(converted.model)  # They hold the author's paths too.
    content = converted.model_proto.SerializeToString()
    session = open_session(content)
    return content, lambda x: torch.from_numpy(session.run(None, {"images": x.numpy()})[0])


FORMATS = {".pt2": _as_pt2, ".onnx": _as_onnx}
