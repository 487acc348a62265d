"""Training settings. The values here are those of `defaults = "fixed"`; defaults.py chooses better ones."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, model_validator

from robustbench_nas.core.keys import NOT_KEYED
from robustbench_nas.core.values import Count, Frozen, NonNegative, Positive, Share, Whole
from robustbench_nas.training.schedules import SCHEDULES, ScheduleName


def _not_an_epoch(share: float) -> float:
    if share >= 1:
        raise ValueError(
            f'this is a share of the training, below 1; write epoch {share:g} as "{share:g}/EPOCHS"'
        )
    return share


Moment = Annotated[NonNegative, AfterValidator(_not_an_epoch)]
"""A point in a training, as a share of its steps, so that it moves when `epochs` changes."""
Fraction = Annotated[Share, Field(lt=1)]
OptimizerName = Literal["sgd", "adam", "muon"]


class LoopSettings(Frozen):
    """What search and final training have in common."""

    optimizer: OptimizerName = "sgd"
    schedule: ScheduleName = "cosine"
    lr: Positive = 0.025
    warmup: Moment = 0.0
    """Until then the rate rises linearly from zero to `lr`."""
    milestones: tuple[Moment, ...] = (0.5, 0.75)
    """At each of these, the schedule "step" multiplies the rate by `step_factor`."""
    step_factor: Share = 0.1
    momentum: Fraction = 0.9
    nesterov: bool = False
    cycle_momentum: bool = False
    """Whether SGD's momentum falls by 0.1 as the rate rises, and comes back, around `momentum`."""
    weight_decay: NonNegative = 3e-4
    decay_batch_norm: bool = True
    batch_norm_momentum: Annotated[Share, Field(gt=0)] | None = None
    clip: NonNegative = 5.0
    """The largest gradient norm; 0 turns clipping off."""
    batch_size: Annotated[int, Field(ge=2)] = 96
    epoch_images: Annotated[int, Field(ge=2)] | None = None
    """Train each epoch on a fresh sample of this size. None takes every image."""
    held_out: Annotated[int, Field(ge=2)] | None = None
    balance: bool = False
    """Whether every class is drawn equally often, and counts alike in held-out figures."""
    eps_warmup: Share = 0.0
    """The share of training over which eps rises from zero."""
    eps_scale: Annotated[Positive, Field(le=4)] = 1.0
    """The training attack's eps, as a multiple of the eps that the model is checked and judged at."""
    pad: Whole = 0
    pad_mode: Literal["zeros", "reflect"] = "zeros"
    flip: bool | Literal["auto"] = False
    """Planning settles "auto", by whether a mirrored image could be one of the dataset's."""
    cutout: Whole = 0
    mixup: NonNegative = 0.0
    """With `cutmix`, this is the alpha of the beta distribution that gives two images their shares."""
    cutmix: NonNegative = 0.0
    label_smoothing: Fraction = 0.0
    awp: Share = 0.0
    """How far adversarial weight perturbation moves each layer, as a share of its norm."""
    awp_from: Moment | None = None
    """If set, the perturbation starts then, and reuses the step's attack instead of running a second one."""
    precision: Literal["fp32", "bf16", "auto"] = "fp32"
    fused: bool = False
    """Whether to use the fused optimiser on CUDA."""

    def learning_rate(self, done: float) -> float:
        """The rate once the share `done` of all steps has passed."""
        if done < self.warmup:
            return self.lr * done / self.warmup
        return self.lr * SCHEDULES[self.schedule](done, self)

    def eps_share(self, done: float) -> float:
        return min(1.0, done / self.eps_warmup) if self.eps_warmup else 1.0

    def images_per_epoch(self, available: int) -> int:
        return min(self.epoch_images or available, available)

    @property
    def mixes_images(self) -> bool:
        return bool(self.mixup or self.cutmix)


class TrainSettings(LoopSettings):
    epochs: Count = 200
    held_out: Whole | None = None
    """0 trains on every image, and makes only the last check."""
    check_steps: Count = 10
    """PGD steps of the held-out check after each epoch."""
    check: Literal["quick", "thorough"] = "quick"
    """A thorough check also attacks with many small steps after each epoch."""
    on_escape: Literal["switch", "warn"] = "switch"
    """Whether an attack goes over to train mode once the network has escaped it in eval mode."""
    recover: bool = False
    """Whether a training that has failed goes back to its last good state."""
    keep: Literal["best", "last", "auto"] = "best"
    """With "auto" it is the last epoch, unless the best is clearly better."""
    average: Fraction = 0.0
    """The decay, at each step, of a moving average of the weights. It is what gets checked and kept."""
    average_warmup: bool = False
    """Whether the decay starts low, so that the average soon forgets the first weights."""
    average_statistics: bool = True
    """Whether batch norm's statistics are averaged too."""
    threshold_stem: bool = False
    """Whether the first convolution is fixed to single pixels, for images that are nearly black and white."""
    start_from: Annotated[str | None, Field(min_length=1), NOT_KEYED] = None
    """A file of weights to fine-tune. The stage's spec keys its content, as it does for `extra_images`."""
    extra_images: Annotated[str | None, Field(min_length=1), NOT_KEYED] = None
    extra_share: Fraction = 0.0
    """The share of each batch that comes from `extra_images`."""
    tensorboard: Annotated[bool, NOT_KEYED] = False
    compile: bool = False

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
            raise ValueError("extra_images needs extra_share, their share of each batch, such as 0.7")
        return self

    def held_out_images(self, available: int) -> int:
        return max(2, min(1000, available // 10)) if self.held_out is None else self.held_out
