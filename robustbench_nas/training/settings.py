"""Training settings. The values here are those of `defaults = "fixed"`; defaults.py chooses better ones."""

import math
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from robustbench_nas.core.keys import NOT_KEYED
from robustbench_nas.core.values import Count, Fraction, Frozen, NonNegative, Positive, Whole


def _not_an_epoch(fraction: float) -> float:
    if fraction >= 1:
        raise ValueError(
            f'this is a fraction of the training, below 1; write epoch {fraction:g} as "{fraction:g}/EPOCHS"'
        )
    return fraction


Moment = Annotated[NonNegative, AfterValidator(_not_an_epoch)]
"""A point in a training, as a fraction of its steps, so that it moves when `epochs` changes."""
BelowOne = Annotated[Fraction, Field(lt=1)]
OptimizerName = Literal["sgd", "adam", "muon"]
ScheduleName = Literal["cosine", "linear", "step"]


class LoopSettings(Frozen):
    """What search and final training have in common."""

    optimizer: OptimizerName = "sgd"
    """`"sgd"`, `"adam"` or `"muon"`. Muon trains the kernels at unit length, and leaves the rest to Adam at
    `lr` / 8."""
    schedule: ScheduleName = "cosine"
    """How the learning rate changes. `"cosine"` and `"linear"` fall to 0, and `"step"` drops at `milestones`.
    A one-cycle schedule is `"linear"` with a `warmup`."""
    lr: Positive = 0.025
    """The highest learning rate."""
    warmup: Moment = 0.0
    """The fraction of the training over which the learning rate rises linearly from 0."""
    milestones: tuple[Moment, ...] = (0.5, 0.75)
    """The fractions of the training at which the schedule `"step"` lowers the learning rate."""
    step_factor: Fraction = 0.1
    """What the schedule `"step"` multiplies the learning rate by at each of `milestones`."""
    momentum: BelowOne = 0.9
    """The optimiser's momentum; for Adam, the first beta."""
    nesterov: bool = False
    """Whether SGD's momentum is Nesterov's."""
    cycle_momentum: bool = False
    """Whether SGD's momentum cycles around `momentum`: down by 0.1 as the learning rate rises, and back as
    the rate falls."""
    weight_decay: NonNegative = 3e-4
    """The optimiser's weight decay. The kernels that Muon trains get none."""
    decay_batch_norm: bool = True
    """Whether weight decay also applies to batch norm's scales and shifts."""
    batch_norm_momentum: Annotated[Fraction, Field(gt=0)] | None = None
    """The momentum of every batch norm's running statistics. By default, each layer keeps its own."""
    clip: NonNegative = 5.0
    """The largest gradient norm; 0 turns clipping off."""
    batch_size: Annotated[int, Field(ge=2)] = 96
    """The largest batch size. An epoch is cut into equal batches of at most this many images."""
    epoch_images: Annotated[int, Field(ge=2)] | None = None
    """Each epoch or trial trains on a fresh sample of this many images. By default, on all."""
    held_out: Annotated[int, Field(ge=2)] | None = None
    """How many training images a search keeps apart to measure rewards on. By default a fifth, and at most
    5,000."""
    balance: bool = False
    """Whether every class is drawn equally often, though an image at most 50 times as often as another.
    An epoch then draws as many images as the split has. Held-out results are means over the classes."""
    eps_warmup: Fraction = 0.0
    """The fraction of training over which eps rises from zero."""
    eps_scale: Annotated[Positive, Field(le=4)] = 1.0
    """The training attack's eps, as a multiple of the eps at which the model is checked and evaluated. rbnas
    usually chooses 1.15."""
    pad: Whole = 0
    """Training images are padded by this many pixels, and then cropped at random to their old size."""
    pad_mode: Literal["zeros", "reflect"] = "zeros"
    """What `pad` fills the border with: `"zeros"` or `"reflect"`."""
    flip: bool | Literal["auto"] = False
    """Whether half of the images are mirrored. `"auto"` mirrors them only if their classes allow it."""
    cutout: Whole = 0
    """The side of a square that is blanked in each image."""
    mixup: NonNegative = 0.0
    """The alpha of mixup: before the attack, each image is blended with a Beta(alpha, alpha) fraction of
    another. 0 turns mixup off."""
    cutmix: NonNegative = 0.0
    """The alpha of CutMix, which pastes a box from another image; 0 turns CutMix off. With `mixup` too, half
    of the images use each."""
    label_smoothing: BelowOne = 0.0
    """How much the labels in the loss are smoothed. The training attack gets unsmoothed labels."""
    awp: Fraction = 0.0
    """How far adversarial weight perturbation (AWP) moves each layer, as a fraction of the layer's norm."""
    awp_from: Moment | None = None
    """The fraction of the training at which AWP starts. If set, AWP reuses each step's adversarial examples,
    and runs no second attack."""
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    """The number format: `"fp32"`, `"bf16"`, or `"auto"` for bf16 on devices that compute in bf16."""
    fused: bool = False
    """Whether to use the fused Adam on CUDA."""
    cuda_graphs: Annotated[bool, NOT_KEYED] = True
    """Whether steps are replayed as a CUDA graph, once that has given the same weights as the code."""

    def learning_rate(self, done: float) -> float:
        """The rate once the fraction `done` of all steps has passed."""
        if done < self.warmup:
            return self.lr * done / self.warmup
        if self.schedule == "cosine":
            fraction = (1 + math.cos(math.pi * (done - self.warmup) / (1 - self.warmup))) / 2
        elif self.schedule == "linear":
            fraction = (1 - done) / (1 - self.warmup)
        else:
            fraction = self.step_factor ** sum(done >= milestone for milestone in self.milestones)
        return self.lr * fraction

    def eps_fraction(self, done: float) -> float:
        return min(1.0, done / self.eps_warmup) if self.eps_warmup else 1.0

    def images_per_epoch(self, available: int) -> int:
        return min(self.epoch_images or available, available)

    @property
    def mixes_images(self) -> bool:
        return bool(self.mixup or self.cutmix)


class TrainSettings(LoopSettings):
    epochs: Count = 200
    """The number of training epochs."""
    held_out: Whole | None = None
    """How many training images are kept apart for the check after each epoch. By default a tenth, and at most
    1,000. With 0, the last epoch is kept."""
    check_steps: Count = 10
    """The number of PGD steps in the check on held-out images after each epoch."""
    check: Literal["quick", "thorough"] = "quick"
    """How hard the held-out images are attacked after each epoch: `"quick"` runs PGD with `check_steps`, and
    `"thorough"` adds an attack of 40 small steps."""
    on_escape: Literal["switch", "warn"] = "switch"
    """What to do about a gap between the modes: examples made in eval mode hardly hurt the network in train
    mode, in which it learns. `"switch"` makes a built-in defense attack in train mode from then on, and
    `"warn"` only warns. In a grid, rbnas chooses `"warn"`."""
    recover: bool = False
    """Whether a training that collapses or diverges goes back to its last good epoch and tries again. rbnas
    chooses it for a lone training. In a grid it never strengthens the defense's attack."""
    keep: Literal["best", "last", "auto"] = "best"
    """Which epoch's weights are the result: the `"best"` on held-out images, or the `"last"`. `"auto"` is the
    last, unless the best leads by two standard errors."""
    average: BelowOne = 0.0
    """The decay, at each step, of a moving average of the weights; 0 turns averaging off. The averaged
    weights are the ones checked and kept."""
    average_warmup: bool = False
    """Whether the decay of `average` starts low: at step n, at most (1 + n) / (10 + n)."""
    average_statistics: bool = True
    """Whether `average` also covers batch norm's running statistics."""
    threshold_stem: bool = False
    """Whether the first convolution is fixed to single pixels, for images that are nearly black and white."""
    start_from: Annotated[str | None, Field(min_length=1), NOT_KEYED] = None
    """A file of weights to fine-tune."""
    extra_images: Annotated[str | None, Field(min_length=1), NOT_KEYED] = None
    """An `.npz` of further training images."""
    extra_share: BelowOne = 0.0
    """The fraction of each batch that comes from `extra_images`."""
    tensorboard: Annotated[bool, NOT_KEYED] = False
    """Whether the training curves are also written for TensorBoard."""
    batch_parts: Annotated[Count, Field(le=4096)] = 1
    """Each batch is cut into at least so many micro-batches, and into one for each of the `processes`. Their
    gradients add up, and batch norm sees one at a time."""
    sync_batch_norm: bool = False
    """Whether batch norm takes its statistics from the images of all `processes`. It needs CUDA."""
    compile: bool = False
    """Whether the network is compiled with `torch.compile` for the training."""

    @model_validator(mode="before")
    @classmethod
    def _keeps_the_last_if_unchecked(cls, keys: Any) -> Any:
        return {"keep": "last"} | keys if isinstance(keys, dict) and keys.get("held_out") == 0 else keys

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.held_out == 1:
            raise ValueError("held_out must be 0, or at least 2")
        if self.held_out == 0 and self.keep == "best":
            raise ValueError(
                'held_out = 0 leaves no images to choose the best by; raise it, or set keep = "last"'
            )
        if self.threshold_stem and self.start_from:
            raise ValueError("threshold_stem would overwrite the first layer of start_from; set it to false")
        if self.extra_images and not self.extra_share:
            raise ValueError("extra_images needs extra_share, their fraction of each batch, such as 0.7")
        return self

    def held_out_images(self, available: int) -> int:
        return max(2, min(1000, available // 10)) if self.held_out is None else self.held_out
