"""Any model, as it was written, behind one way of calling it: float32 images in, float32 scores out."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import DeviceError, InputError, PluginError
from robustbench_nas.models.borrowing import all_modules, borrowed
from robustbench_nas.models.outputs import UnreadableOutput, score_tables, two_classes
from robustbench_nas.models.repeatable import changed_in
from robustbench_nas.models.state import FirstState
from robustbench_nas.runtime.batches import filled
from robustbench_nas.runtime.memory import is_out_of_memory
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.runtime.torch_internals import write_count

_WILD_PIXEL = 100.0


class CannotClassify(Exception):
    """No way of calling the model works. The message completes a sentence about the model."""


class Classifier(nn.Module):
    """It returns a column for each class, and at least two."""

    def __init__(
        self,
        model: nn.Module,
        classes: int,
        dtype: torch.dtype,
        needs_autograd: bool,
        fixed_batch: int | None,
    ) -> None:
        super().__init__()
        self.model, self.classes = model, classes
        self.dtype, self.needs_autograd, self.fixed_batch = dtype, needs_autograd, fixed_batch
        self.training = False
        self.largest_batch: int | None = None
        """A larger batch is cut into several calls."""
        self._largest_taken = 0
        self.converted = ""
        """A weight or buffer that the model, as it was given, has in another precision than float32."""
        self.plain_halves: list[tuple[nn.Module, str, torch.dtype]] = []
        """The plain attributes that were given in half precision, which `Module.float` would leave."""
        self.gives_one_probability = False
        self.first_tables: list[tuple[str, Tensor]] = []
        """The outputs of its first call that can be its scores, best first."""
        self.first_state: FirstState | None = None
        """A model that remembers its queries gets each from this state."""
        self.remembers = False
        """Whether one query was seen to change the answer to the next."""
        self.learns = ""
        """The name of a weight that changes with each call, if one does."""

    def forward(self, x: Tensor) -> Tensor:
        if len(x) > (size := batch_size_for(self, len(x))):
            return torch.cat([self(part) for part in x.split(size)])
        try:
            scores = self._scores(x) if len(x) == size else self._padded(x, size)
            self._largest_taken = max(self._largest_taken, size)
        except Exception as error:
            if self.fixed_batch or not is_models_own(error):
                raise
            if len(x) == 1:  # A `squeeze()` inside the model takes the batch dimension from a single image.
                scores = self._padded(x, 2)
            elif 0 < self._largest_taken < len(x):  # An exported model may have a largest batch.
                self.largest_batch = max(self._largest_taken, len(x) // 2)
                return self(x)
            else:
                raise
        return two_classes(scores, self.gives_one_probability) if scores.shape[1] == 1 else scores

    @contextmanager
    def as_given(self) -> Iterator[None]:
        """Meanwhile the model keeps its state from call to call, and its plain tensors their precision."""
        if first_state := self.first_state:
            first_state.restore()
        state, self.first_state = FirstState(all_modules(self.model)), None
        try:
            for module, name, dtype in self.plain_halves:
                setattr(module, name, getattr(module, name).to(dtype))
            yield
        finally:
            state.restore()
            self.first_state = first_state

    def _tables(self, x: Tensor) -> list[tuple[str, Tensor]]:
        """The model's outputs that can be its scores, best first."""
        if self.first_state:
            self.first_state.restore()
        # The model gets a copy, since some normalise in place. A flat copy makes the gradient contiguous.
        x = x.flatten().to(self.dtype, copy=True).view(x.shape)
        if not self.needs_autograd:
            return score_tables(self.model(x), len(x), self.classes)
        with torch.enable_grad():
            output = self.model(x if x.requires_grad else x.detach().requires_grad_())
        return score_tables(output, len(x), self.classes)

    def _scores(self, x: Tensor) -> Tensor:
        tables = self._tables(x)
        self.first_tables = self.first_tables or [(place, table.detach()) for place, table in tables]
        scores = tables[0][1].float()
        return scores if torch.is_grad_enabled() else scores.detach()

    def _padded(self, x: Tensor, size: int) -> Tensor:
        return self._scores(filled(x, size))[: len(x)]


def batch_size_for(model: nn.Module, wanted: int) -> int:
    """The number of images nearest to `wanted` that `model`, if it is a `Classifier`, takes in one call."""
    return getattr(model, "fixed_batch", None) or min(wanted, getattr(model, "largest_batch", None) or wanted)


@contextmanager
def as_classifier(
    model: nn.Module,
    x: Tensor,
    classes: int,
    batch_sizes: Sequence[int] = (),
    largest_batch: int | None = None,
) -> Iterator[Classifier]:
    """Borrow `model` on the device of the few images `x`, in the plainest way in which it works.

    That is in float32 with frozen weights. Failing that, it may take gradients of its own, keep its own
    precision, or get batches of one fixed size: the one it was exported with, one of `batch_sizes`, or 1.
    It gets more than `largest_batch` images in a call only if it fails on fewer.
    """
    modules, errors = all_modules(model), []
    dtypes = {weight.dtype for module in modules for weight in module.parameters(recurse=False)}
    own = [dtype for dtype in dtypes if dtype.is_floating_point and dtype != torch.float32]
    precisions = [(True, torch.float32), *((False, dtype) for dtype in (torch.float32, *own) if own)]
    converted, plain_halves = _other_precision(modules), _plain_halves(modules)
    exported = _exported_batch_sizes(modules)
    # An ONNX model cuts other batches to its own size, in a loop that a proof could not follow.
    declared = [size for module in modules if isinstance(size := vars(module).get("fixed_batch"), int)]
    sizes = dict.fromkeys([*declared, *[1] * (largest_batch == 1), None, *exported, *batch_sizes, 1])
    for size, (float32, dtype), needs_autograd in product(sizes, precisions, (False, True)):
        with borrowed(model, x.device, float32=float32, frozen=not needs_autograd):
            classifier, state = Classifier(model, classes, dtype, needs_autograd, size), FirstState(modules)
            classifier.converted, classifier.plain_halves = converted, plain_halves
            classifier.largest_batch = largest_batch and max(2, largest_batch)
            try:
                _try_out(classifier, x, state)
            except Exception as error:
                state.restore()
                if not is_models_own(error):
                    raise
                errors.append(error)
                continue
            try:
                yield classifier
            finally:
                state.restore()
            return
    raise CannotClassify(failure(x.shape[1:], errors[0])) from errors[0]


def failure(shape: Sequence[int], error: Exception) -> str:
    if isinstance(error, UnreadableOutput):
        return str(error)
    return f"it fails on images of {'x'.join(map(str, shape))} ({type(error).__name__}: {error})"


@torch.no_grad()
def _try_out(classifier: Classifier, x: Tensor, state: FirstState) -> None:
    weights = dict(classifier.model.named_parameters())
    before = {name: write_count(weight) for name, weight in weights.items()}
    scores = classifier(x)
    if state.restore():
        _study_state(classifier, x, state)
    # Some layers write to their weights without changing them, or set them up in their first call.
    if written := {
        name: weight.clone() for name, weight in weights.items() if write_count(weight) != before[name]
    }:
        classifier(1 - x)
        classifier.learns = next(
            (name for name in written if not torch.allclose(weights[name], written[name], 1e-6, 0)), ""
        )
    if scores.shape[1] == 2 and not scores[:, 0].any():
        # It has one output. A logit leaves [0, 1] for some of these images, and a probability never does.
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x)
        wild = (x, 1 - x, noise, _WILD_PIXEL * (noise - 0.5), _WILD_PIXEL * (0.5 - noise))
        values = torch.cat([classifier(images)[:, 1] for images in wild])
        classifier.gives_one_probability = not ((values < 0) | (values > 1)).any()


def _study_state(classifier: Classifier, x: Tensor, state: FirstState) -> None:
    """A cache that the first call fills, and that changes no answer, is no state."""

    def answers(images: Tensor) -> Tensor:
        with seeded_globals(0, x.device):
            return classifier(images)

    near, later = 0.98 * x + 0.01, []
    fresh = answers(near)
    state.restore()
    answers(x)
    changed = changed_in(classifier.model, lambda: later.append(answers(near)))
    classifier.remembers = not torch.allclose(later[0], fresh, 1e-4, 1e-6, equal_nan=True)
    if changed or classifier.remembers:
        classifier.first_state = state


def _other_precision(modules: list[nn.Module]) -> str:
    """A constant in float64 is no other precision, since a model casts it to that of its weights."""
    for module in modules:
        weights = dict(module.named_parameters(recurse=False))
        for name, value in (dict(module.named_buffers(recurse=False)) | weights).items():
            same = (torch.float32,) if name in weights else (torch.float32, torch.float64)
            if value.is_floating_point() and value.dtype not in same:
                return f"its {type(module).__name__}.{name} is in {value.dtype}"
    return ""


def _plain_halves(modules: list[nn.Module]) -> list[tuple[nn.Module, str, torch.dtype]]:
    return [
        (module, name, value.dtype)
        for module in modules
        for name, value in vars(module).items()
        if isinstance(value, Tensor) and value.is_floating_point() and value.element_size() < 4
    ]


def _exported_batch_sizes(modules: list[nn.Module]) -> list[int]:
    """`torch.export` fixes the batch size unless it is told otherwise."""
    graphs = [module.graph for module in modules if isinstance(module, torch.fx.GraphModule)]
    examples = [node.meta.get("val") for graph in graphs for node in graph.find_nodes(op="placeholder")]
    sizes = [example.shape[0] for example in examples if isinstance(example, Tensor) and example.dim()]
    return [size for size in sizes if isinstance(size, int)]


def is_models_own(error: Exception) -> bool:
    """False for errors that no other way of calling the model could hint, or that explain themselves."""
    return not (isinstance(error, InputError | PluginError | DeviceError) or is_out_of_memory(error))
