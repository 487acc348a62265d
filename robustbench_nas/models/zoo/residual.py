"""The networks of the search space `residual`: a stem, stages of residual blocks, and a head."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, Literal

from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.values import Count, Frozen, Whole
from robustbench_nas.ops.basic import grid_means, spatial_mean
from robustbench_nas.ops.building import build_op
from robustbench_nas.ops.conv_bn import ConvBN
from robustbench_nas.ops.denoise import Denoise
from robustbench_nas.ops.gabor import Gabor

Stem = Literal["3x3", "3x3/2", "6x6/2"]
Block = Literal["single", "basic", "pre-activation", "bottleneck", "inverted", "plain"]
Activation = Literal["relu", "silu", "gelu"]
Downsampling = Literal["stride", "average", "max"]
Head = Literal["mean", "quarters", "dense"]
MOST_BLOCKS, MOST_STAGES, MOST_CHANNELS = 32, 6, 8192

_ACTIVATIONS = {"relu": nn.ReLU, "silu": nn.SiLU, "gelu": nn.GELU}
_EXTRAS: dict[str, Callable[[int, int], nn.Module]] = {"gabor": Gabor, "denoise": Denoise}
_SMALLEST_HALVED = 4
_EXPANSION, _SQUEEZE = 3, 4
_GRID_SIDES = {"mean": 1, "quarters": 2, "dense": 4}
_DENSE_EXPANSION = 2
_LOGIT_SCALE = 0.3  # As in fastnet, whose recipe trains these networks in a search.


class Stage(Frozen):
    width: Annotated[Count, Field(le=MOST_CHANNELS)]
    blocks: Annotated[Whole, Field(le=MOST_BLOCKS)]
    kernel: Literal[3, 5]
    extra: str
    """One of `EXTRAS`, or the name of an op."""


class Layout(Frozen):
    stem: Stem
    block: Block
    activation: Activation
    downsampling: Downsampling
    squeeze_excite: bool
    head: Head
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=MOST_STAGES)


class ResidualNetwork(nn.Module):
    """The stem opens the first stage. Each later one opens by halving the image and changing the width."""

    def __init__(self, layout: Layout, info: DataInfo) -> None:
        super().__init__()
        activation, side = _ACTIVATIONS[layout.activation], min(info.height, info.width)
        layers: list[nn.Module] = []
        inputs = info.channels
        for number, stage in enumerate(layout.stages):
            halves = side >= _SMALLEST_HALVED and (number > 0 or layout.stem != "3x3")
            side //= 2 if halves else 1
            layers += [*_opening(layout, number, inputs, halves), activation()]
            layers += (_Block(layout, stage) for _ in range(stage.blocks))
            if stage.blocks and layout.block == "pre-activation":
                layers += [nn.BatchNorm2d(stage.width), activation()]
            if stage.extra != "none":
                layers.append(_EXTRAS.get(stage.extra, partial(build_op, stage.extra))(stage.width, 1))
            inputs = stage.width
        self.body, self.grid_side = nn.Sequential(*layers), min(side, _GRID_SIDES[layout.head])
        features = inputs * self.grid_side**2
        self.head = (
            _DenseHead(features, _DENSE_EXPANSION * inputs, info.classes, activation())
            if layout.head == "dense"
            else nn.Linear(features, info.classes)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.body(x)
        features = grid_means(x, self.grid_side) if self.grid_side > 1 else spatial_mean(x)
        return _LOGIT_SCALE * self.head(features)

    def multiply_adds(self, height: int, width: int) -> int:
        """What `count_multiply_adds` gives, without its pass through the network, which is slow."""
        total = sum(weight.numel() for weight in self.head.parameters() if weight.dim() > 1)
        for layer in self.body.modules():
            if isinstance(layer, nn.Conv2d):
                reach = 2 * int(layer.padding[0]) - layer.kernel_size[0]
                height, width = ((side + reach) // layer.stride[0] + 1 for side in (height, width))
                total += layer.weight.numel() * height * width
            elif isinstance(layer, nn.AvgPool2d | nn.MaxPool2d):
                height, width = height // 2, width // 2
            elif isinstance(layer, nn.Linear):
                total += layer.weight.numel()
            elif isinstance(layer, Gabor | Denoise):
                channels, pixels = layer.bn.num_features, height * width
                total += channels * pixels * (9 if isinstance(layer, Gabor) else 2 * min(channels, pixels))
        return total


def _opening(layout: Layout, number: int, inputs: int, halves: bool) -> list[nn.Module]:
    width = layout.stages[number].width
    if not halves:
        return [ConvBN(inputs, width, 3)]
    if number == 0 and layout.stem == "6x6/2":
        return [nn.Conv2d(inputs, width, 6, stride=2, padding=2)]
    if number == 0 or layout.downsampling == "stride":
        return [ConvBN(inputs, width, 3, stride=2)]
    return [(nn.AvgPool2d if layout.downsampling == "average" else nn.MaxPool2d)(2), ConvBN(inputs, width, 3)]


class _Block(nn.Module):
    def __init__(self, layout: Layout, stage: Stage) -> None:
        super().__init__()
        activation, width = _ACTIVATIONS[layout.activation], stage.width
        self.branch = nn.Sequential(*_branch(layout.block, width, stage.kernel, activation))
        if layout.squeeze_excite:
            self.branch.append(_SqueezeExcite(width, activation()))
        self.after = activation() if layout.block in ("basic", "bottleneck") else nn.Identity()
        self.has_a_shortcut = layout.block != "plain"

    def forward(self, x: Tensor) -> Tensor:
        return self.after(x + self.branch(x)) if self.has_a_shortcut else self.branch(x)


def _branch(block: Block, width: int, kernel: int, activation: type[nn.Module]) -> list[nn.Module]:
    if block in ("single", "plain"):
        return [ConvBN(width, width, kernel), activation()]
    if block == "basic":
        return [ConvBN(width, width, kernel), activation(), ConvBN(width, width, kernel)]
    if block == "pre-activation":
        last = nn.Conv2d(width, width, kernel, padding=kernel // 2, bias=False)
        return [nn.BatchNorm2d(width), activation(), ConvBN(width, width, kernel), activation(), last]
    inner = _EXPANSION * width if block == "inverted" else max(1, width // 2)
    middle = ConvBN(inner, inner, kernel, groups=inner if block == "inverted" else 1)
    return [ConvBN(width, inner, 1), activation(), middle, activation(), ConvBN(inner, width, 1)]


class _DenseHead(nn.Module):
    """Its hidden weight has a kernel's shape, because Muon moves only kernels."""

    has_a_kernel = True

    def __init__(self, features: int, hidden: int, classes: int, activation: nn.Module) -> None:
        super().__init__()
        self.weight = nn.Conv2d(features, hidden, 1, bias=False).weight
        self.rest = nn.Sequential(nn.BatchNorm1d(hidden), activation, nn.Linear(hidden, classes))

    def forward(self, x: Tensor) -> Tensor:
        return self.rest(F.linear(x, self.weight.flatten(1)))


class _SqueezeExcite(nn.Module):
    def __init__(self, width: int, activation: nn.Module) -> None:
        super().__init__()
        inner = max(1, width // _SQUEEZE)
        self.gate = nn.Sequential(nn.Linear(width, inner), activation, nn.Linear(inner, width), nn.Sigmoid())

    def forward(self, x: Tensor) -> Tensor:
        return x * self.gate(spatial_mean(x))[:, :, None, None]
