"""Writing a model as a file that runs without rbnas."""

import io
import warnings
from collections.abc import Callable, Sequence
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import PathLike, user_path
from robustbench_nas.models.borrowing import borrowed
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.models.outputs import score_tables
from robustbench_nas.runtime.precision import full_precision
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.store.atomic import write_atomically

_TRACED_IMAGES, _CHECKED_BATCHES = 3, (1, 5)
_TOLERANCE = 1e-3
_CPU = torch.device("cpu")


class _Program(NamedTuple):
    content: bytes
    run: Callable[[Tensor], Tensor]
    """It is made from `content` alone."""


class _Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.training = model, False

    def forward(self, images: Tensor) -> Tensor:
        output = self.model(images)
        is_plain = isinstance(output, Tensor) and output.dim() == 2
        return output if is_plain else score_tables(output, images.shape[0], 2)[0][1]


def export_model(model: nn.Module, path: PathLike, *, shape: Sequence[int] | None = None) -> None:
    """Write `model`, in eval mode, as a `.pt2` or `.onnx` file that needs nothing of rbnas.

    The file takes a batch of any size, and gives the logits. It is written only if it answers as `model`
    does. `shape` is an image's channels, height and width, which a model from rbnas knows itself.

    >>> import torch
    >>> rb.export_model(rb.load_model(model_file), "model.pt2")
    >>> torch.export.load("model.pt2").module()(images).shape[1]
    10
    """
    file = user_path(path)
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if (write := {".pt2": _as_pt2, ".onnx": _as_onnx}.get(file.suffix.lower())) is None:
        raise InputError(f"Name a file that ends in .pt2 or .onnx, not {file.name}.")
    own = (part.image_shape for part in model.modules() if isinstance(part, Normalized))
    if not (shape := shape or next(filter(None, own), None)):
        raise InputError("Say which images the model takes, as in shape=(3, 32, 32).")
    with full_precision(_CPU), seeded_globals(0), borrowed(model, _CPU), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # They are about torch's own workings, and the result is checked.
        logits = _Logits(model)
        try:
            program = write(_exported(logits, torch.rand(_TRACED_IMAGES, *shape)))
            gaps = [_gap(logits, program, torch.rand(count, *shape)) for count in _CHECKED_BATCHES]
        except InputError:
            raise
        except Exception as error:
            reason = next(iter(str(error).strip().splitlines()), "")[:300]
            raise InputError(f"torch cannot export this model ({type(error).__name__}: {reason})") from error
    if not all(gap <= _TOLERANCE for gap in gaps):
        raise InputError(
            f"As {file.suffix}, the model gives other logits, so nothing was written. Is it random?"
        )
    write_atomically(file, program.content)


def _exported(model: nn.Module, x: Tensor) -> torch.export.ExportedProgram:
    program = torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for graph in program.graph_module.modules():
        for node in graph.graph.nodes:
            node.meta.pop("stack_trace", None)  # Its paths would tell a reviewer who the author is.
    return program


@torch.no_grad()
def _gap(model: nn.Module, program: _Program, x: Tensor) -> float:
    answers = []
    for call in (model, program.run):
        with seeded_globals(0):
            answers.append(call(x.clone()))
    return float((answers[0] - answers[1]).abs().max() / answers[0].abs().max().clamp_min(1e-3))


def _as_pt2(program: torch.export.ExportedProgram) -> _Program:
    torch.export.save(program, buffer := io.BytesIO())
    return _Program(buffer.getvalue(), torch.export.load(io.BytesIO(buffer.getvalue())).module())


def _as_onnx(program: torch.export.ExportedProgram) -> _Program:
    if not (find_spec("onnxscript") and find_spec("onnxruntime")):
        raise InputError('ONNX needs an extra. In the rbnas checkout, run: pip install ".[onnx]"')
    import onnxruntime

    converted = torch.onnx.export(program, input_names=["images"], output_names=["logits"], verbose=False)
    assert converted is not None
    content = converted.model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(content, providers=["CPUExecutionProvider"])
    return _Program(content, lambda x: torch.from_numpy(session.run(None, {"images": x.numpy()})[0]))
