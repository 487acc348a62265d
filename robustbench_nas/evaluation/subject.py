"""A user's model as attacks see it and as verdicts score it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import Caveat
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.batching import BatchSize, is_out_of_memory
from robustbench_nas.evaluation.isolation import borrowed

AVERAGED_PASSES = 8
VOTING_PASSES = 11
_SAMPLE_IMAGES = 16
_SAMPLE_PASSES = 6
_RANDOM_CHANGE = 1e-4  # rounding on a GPU stays below it


class Subject(nn.Module):
    """Returns differentiable logits, averaged over passes if the model is random."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model
        self.training = False
        self.gives_probabilities = False
        self.is_random = False
        self.gradient_error = ""

    def forward(self, x: Tensor) -> Tensor:
        logits = self._logits(x)
        if self.is_random:
            logits = sum((self._logits(x) for _ in range(AVERAGED_PASSES - 1)), logits) / AVERAGED_PASSES
        if x.requires_grad and not logits.requires_grad:
            # The model cut its graph. Attacks get a zero gradient instead of an error.
            logits = logits + 0 * x.flatten(1)[:, :1]
        return logits

    def _logits(self, x: Tensor) -> Tensor:
        x = x.detach() if self.gradient_error else x
        # A copy, since some models normalise in place; a flat one, so that the gradient is contiguous.
        output = self.model(x.flatten().clone().view(x.shape)).float()
        return output.clamp_min(torch.finfo(output.dtype).tiny).log() if self.gives_probabilities else output

    @torch.no_grad()
    def judge(self, x: Tensor, y: Tensor, batch_size: int) -> tuple[Tensor, Tensor]:
        """For each image: whether most passes classify it correctly, and whether any gave NaN."""
        if any(module.training for module in self.model.modules()):  # an attack switched modes
            self.eval()
        passes = VOTING_PASSES if self.is_random else 1
        votes, any_nan = torch.zeros_like(y), torch.zeros_like(y, dtype=torch.bool)
        for _ in range(passes):
            logits = torch.cat([self._logits(batch) for batch in x.split(batch_size)])
            nan = logits.isnan().any(1)
            votes += (logits.argmax(1) == y) & ~nan
            any_nan |= nan
        return votes > passes // 2, any_nan


@contextmanager
def examined(model: nn.Module, images: Images, device: torch.device, batch: BatchSize) -> Iterator[Subject]:
    """Borrow `model`, check that it fits `images`, and find out what kind of output it gives."""
    with borrowed(model, device):
        x = images.batch(torch.arange(min(len(images), _SAMPLE_IMAGES)), device)
        outputs = torch.stack(
            [batch.fit(lambda size: _outputs(model, x, size)) for _ in range(_SAMPLE_PASSES)]
        )
        classes, highest = outputs.shape[2], int(images.labels.max())
        if highest >= classes:
            raise InputError(
                f"The labels go up to {highest}, but the model has only {classes} outputs. "
                "Check that model and dataset belong together, and that labels count from 0."
            )
        subject = Subject(model)
        subject.is_random = outputs_differ(outputs[0], outputs, _RANDOM_CHANGE)
        numbers = outputs[:, outputs.isfinite().all(2).all(0)]
        if numbers.numel():
            subject.gives_probabilities = bool(numbers.min() >= 0 and (numbers.sum(2) - 1).abs().max() < 1e-3)
        subject.gradient_error = batch.fit(lambda size: _gradient_error(subject, x[: min(size, 2)]))
        yield subject


def outputs_differ(first: Tensor, second: Tensor, share: float) -> bool:
    """By over `share` of the two leading outputs, so that classes masked with -1e9 hide nothing."""
    scale = first.topk(2).values.nan_to_num(0, 0, 0).abs().max()
    return bool(((first - second).abs() > share * first.abs().clamp_min(scale)).any())


@torch.enable_grad()
def _gradient_error(subject: Subject, x: Tensor) -> str:
    """Why autograd fails on the model, as it does on floor division or `x.numpy()`; else nothing."""
    x = x.clone().requires_grad_()
    try:
        torch.autograd.grad(subject(x).sum(), x, allow_unused=True)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        return str(error).partition("\n")[0] or type(error).__name__
    return ""


@torch.no_grad()
def _outputs(model: nn.Module, x: Tensor, batch_size: int) -> Tensor:
    outputs = []
    for batch in x.split(batch_size):
        try:
            output = model(batch.clone())
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(
                f"The model cannot take a batch of shape {tuple(batch.shape)}: {error}\n"
                "Check that model and dataset belong together."
            ) from error
        if (
            not isinstance(output, Tensor)
            or output.dim() != 2
            or len(output) != len(batch)
            or output.shape[1] < 2
        ):
            found = (
                f"shape {tuple(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
            )
            raise InputError(
                f"For {len(batch)} images the model returned {found}. Wrap it so that it returns one tensor "
                "of logits, of shape (images, classes), with at least two classes."
            )
        outputs.append(output.float())
    return torch.cat(outputs)


def nan_caveats(count: int, kind: str) -> list[Caveat]:
    message = f"The model returned NaN for {count} of the {kind} images. They count as misclassified."
    return [Caveat(code="nan-logits", message=message)] if count else []
