"""Reading an ONNX graph, and bringing it into the form that the converter reads best."""

import sys
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from robustbench_nas.core.errors import InputError, first_sentence
from robustbench_nas.models.io.onnx_names import OnnxName

_OLDEST_OPSET = 7  # onnxruntime runs none before it.
_DTYPES = {"FLOAT": torch.float32, "DOUBLE": torch.float64, "FLOAT16": torch.float16}


class Input(NamedTuple):
    key: str
    batch: int | None
    """None if the file takes a batch of any size."""
    sizes: tuple[int, ...]
    dtype: torch.dtype


def read_graph(file: Path) -> Any:
    """The file's `ModelProto`, with its external data."""
    import onnx

    try:
        model = onnx.load(file, format="protobuf")
        if not model.graph.node:
            raise ValueError("It holds no graph.")
        opset = max(used.version for used in model.opset_import if used.domain in ("", "ai.onnx"))
        return (
            model if opset >= _OLDEST_OPSET else onnx.version_converter.convert_version(model, _OLDEST_OPSET)
        )
    except OSError as error:
        raise InputError(f"Cannot read {error.filename or file}: {error.strerror or error}.") from None
    except Exception as error:
        raise InputError(
            f"{file} cannot be read as ONNX ({first_sentence(error)}) Copy it again, with any file of "
            "weights that lies beside it."
        ) from None


def image_input(model: Any, name: OnnxName, image_shape: tuple[int, int, int] | None) -> Input:
    import onnx

    # Old files list their weights among the inputs.
    weights = {weight.name for weight in model.graph.initializer}
    inputs = [given for given in model.graph.input if given.name not in weights]
    tensor = inputs[0].type.tensor_type if len(inputs) == 1 else None
    dtype = tensor and _DTYPES.get(onnx.TensorProto.DataType.Name(tensor.elem_type))
    if not (tensor and dtype and len(tensor.shape.dim) > 1):
        found = ", ".join(map(onnx.helper.printable_value_info, inputs)) or "nothing"
        raise InputError(
            f"{name.file} takes {found}. A model must take one tensor of floats, with the batch first."
        )
    batch, *sizes = (max(0, dim.dim_value) for dim in tensor.shape.dim)
    if 0 in sizes:
        if image_shape is None:
            raise InputError(
                f"{name.file} leaves the size of its images open. Add it to the name, as in :shape=3x32x32."
            )
        channels, height, width = image_shape
        layouts = {"chw": image_shape, "hwc": (height, width, channels)}
        shapes = [shape for order, shape in layouts.items() if name.order in (None, order)]
        for shape in (*shapes, (channels * height * width,)):
            if len(shape) == len(sizes) and all(a in (0, b) for a, b in zip(sizes, shape, strict=True)):
                return Input(inputs[0].name, batch or None, shape, dtype)
        found = onnx.helper.printable_value_info(inputs[0])
        raise InputError(f"{name.file} takes {found}, but the images are {channels}x{height}x{width}.")
    return Input(inputs[0].name, batch or None, tuple(sizes), dtype)


def open_batch(model: Any, batch: int) -> None:
    """Let each reshaping that starts with `batch` take any size. The caller must check that guess."""
    from onnx import numpy_helper

    constants = {tensor.name: tensor for tensor in model.graph.initializer}
    for node in model.graph.node:
        if node.op_type == "Reshape" and node.input[-1] in constants:
            shape = numpy_helper.to_array(constants[node.input[-1]]).copy()
            if len(shape) and shape[0] == batch:
                shape[0] = 0 if -1 in shape else -1  # 0 keeps the input's size, and -1 takes what is left.
                node.input[-1] = f"{node.output[0]} shape"
                model.graph.initializer.append(numpy_helper.from_array(shape, node.input[-1]))
                del node.attribute[:]  # Its only one, `allowzero`, would make 0 a size.


def simplified(model: Any) -> Any:
    """A copy with its constants folded and stored as weights, where the converter looks for them."""
    import onnx_ir
    from onnx_ir.passes import common
    from onnxscript import optimizer

    graph = onnx_ir.from_proto(deepcopy(model))
    for step in (
        common.RemoveInitializersFromInputsPass(),
        common.InlinePass(),
        partial(optimizer.fold_constants, input_size_limit=sys.maxsize, output_size_limit=sys.maxsize),
        common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        common.IdentityEliminationPass(),
        common.RemoveUnusedNodesPass(),
    ):
        step(graph)
    weights = graph.graph.initializers
    for node in graph.graph:
        # The converter does not know this attribute of batch norm, even at its default.
        if node.attributes.get_int("training_mode") == 0:
            del node.attributes["training_mode"]
        # It takes any weight of a product for the right-hand factor.
        if node.op_type == "MatMul" and (left := node.inputs[0]) is not None and left.name in weights:
            graph.graph.insert_before(node, hiding := onnx_ir.node("Identity", [left]))
            node.replace_input_with(0, hiding.outputs[0])
    return onnx_ir.to_proto(graph)
