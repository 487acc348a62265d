"""`rb.export_model`, which writes a file only if it is the model."""

import io
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from numbers import Integral

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import PathLike, user_path
from robustbench_nas.models.borrowing import all_modules, borrowed
from robustbench_nas.models.export.formats import FORMATS
from robustbench_nas.models.export.logits import Logits
from robustbench_nas.models.export.refusals import explained
from robustbench_nas.models.export.tracing import traced
from robustbench_nas.models.io.agreement import everyday_images, same_logits, trial_images
from robustbench_nas.models.layout import use_default_layout
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.models.repeatable import changed_by_a_call
from robustbench_nas.models.state import FirstState
from robustbench_nas.runtime.precision import full_precision
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.store.atomic import write_atomically

_TRACED_IMAGES = 3
# A trace says nothing about a single image. Many calls show a generator that the model keeps out of sight.
_REPEATS = 30
_CHECKED_BATCHES = (5, 1, *[2] * _REPEATS)
_HALF_PRECISION = "The model is in half precision. Export model.float(), if that is near enough."
_CPU = torch.device("cpu")


def export_model(
    model: nn.Module, path: PathLike, *, shape: Sequence[int] | None = None, classes: int | None = None
) -> None:
    """Write `model`, in eval mode, as a `.pt2` or `.onnx` file that needs nothing of rbnas.

    The file takes a batch of any size, and gives the logits. It is written only if it answers as `model`
    does. `shape` is an image's channels, height and width. `classes` tells the logits from the model's other
    outputs, where that is in doubt. A model from rbnas knows both itself.

    >>> import torch
    >>> rb.export_model(rb.load_model(model_file), "model.pt2")
    >>> torch.export.load("model.pt2").module()(images).shape[1]
    10
    """
    file = user_path(path)
    if not isinstance(model, nn.Module):
        raise InputError(f"The model must be a torch.nn.Module, not a {type(model).__name__}.")
    if (convert := FORMATS.get(suffix := file.suffix.lower())) is None:
        raise InputError(f"Name a file that ends in .pt2 or .onnx, not {file.name}.")
    ours = next((part for part in model.modules() if isinstance(part, Normalized) and part.image_shape), None)
    if ours is not None:
        shape, classes = shape or ours.image_shape, classes or ours.classes
    if not (isinstance(shape, Sequence) and shape and all(map(_is_count, shape))):
        raise InputError("Say which images the model takes, as in shape=(3, 32, 32).")
    if not (classes is None or _is_count(classes)):
        raise InputError(f"classes is the number of classes, not {classes!r}.")
    x = trial_images(_TRACED_IMAGES, shape, seed=0)
    with _prepared(model):
        with explained(f"The model fails on images of {'x'.join(map(str, shape))}"):
            logits = Logits(model, x, classes)
            if changed := changed_by_a_call(logits, x):
                raise InputError(
                    f"Each call of the model changes {changed}, and a file would keep one value of that for "
                    "ever. Keep no state between calls, and draw random numbers from torch's global "
                    "generator, which a .pt2 file can do too."
                )
        hint = "" if logits.dtype == torch.float32 else _HALF_PRECISION
        with explained(f"torch cannot export this model as {suffix}", hint):
            content, run = convert(traced(logits, x))
        with explained(f"The model cannot be compared with its {suffix} file"):
            _compare(logits, run, shape, suffix)
    write_atomically(file, content)


def _is_count(value: object) -> bool:
    return isinstance(value, Integral) and int(value) > 0


@contextmanager
def _prepared(model: nn.Module) -> Iterator[None]:
    """The model on the CPU, in the default layout. It stays in half precision, which is another function."""
    modules = all_modules(model)
    weights = [weight for module in modules for weight in module.parameters(recurse=False)]
    is_half = any(weight.dtype in (torch.float16, torch.bfloat16) for weight in weights)
    with ExitStack() as stack:
        stack.enter_context(full_precision(_CPU))
        stack.enter_context(seeded_globals(0))
        stack.enter_context(borrowed(model, _CPU, float32=not is_half, frozen=False))
        stack.callback(FirstState(modules).restore)
        use_default_layout(model)
        # torch prints whole graphs and notes on its own workings, and the result is checked anyway.
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable()
        yield


@torch.no_grad()
def _compare(model: Logits, run: Callable[[Tensor], Tensor], shape: Sequence[int], suffix: str) -> None:
    def answer(call: Callable[[Tensor], Tensor], x: Tensor, seed: int) -> Tensor:
        with seeded_globals(seed):
            return call(x.clone())

    trials = [trial_images(count, shape, seed) for seed, count in enumerate(_CHECKED_BATCHES, start=1)]
    everyday = everyday_images(shape)
    # A model may have no answer for a flat image, as when it divides by the contrast.
    everyday = everyday[~answer(model, everyday, 0).isnan().any(1)]
    for seed, x in enumerate(filter(len, [*trials, everyday]), start=1):
        wanted = answer(model, x, seed)
        if seed == 1 and not wanted.isfinite().any():
            raise InputError("The model gives no finite logit for random images, so no file can be checked.")
        if same_logits(answer(run, x, seed), wanted):
            continue
        if any(not same_logits(answer(model, x, other), wanted) for other in range(_REPEATS)):
            cause = (
                "The model itself answers differently from call to call. Only a .pt2 file can do that, and "
                "only by drawing from torch's global generator."
            )
        elif x is everyday:
            cause = (
                "They differ on images with equal or saturated pixels, so look for a step that breaks ties, "
                "as topk and sort do, or that has a special case at 0, as atan2 has."
            )
        elif len(x) == 1:
            cause = "The model must treat a single image as it treats a batch."
        elif model.dtype != torch.float32:
            cause = _HALF_PRECISION
        else:
            cause = "A step of it may be hidden from torch, or may magnify rounding errors."
        raise InputError(f"As {suffix}, the model gives other logits, so nothing was written. {cause}")
