"""The pre-activation ResNets on which adversarial training is usually reported."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Literal

from pydantic import AfterValidator
from torch import Tensor, nn

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.values import Count, Positive
from robustbench_nas.models.zoo.baselines import pooled_head, scaled, stage_stride
from robustbench_nas.ops.conv_bn import ConvBN
from robustbench_nas.ops.strided import subsampled

Activation = Literal["relu", "leaky-relu", "silu", "gelu", "elu", "softplus", "mish"]
_ACTIVATIONS: dict[Activation, Callable[[], nn.Module]] = {
    "relu": partial(nn.ReLU, inplace=True),
    "leaky-relu": partial(nn.LeakyReLU, 0.1, inplace=True),
    "silu": nn.SiLU,
    "gelu": nn.GELU,
    "elu": nn.ELU,
    "softplus": nn.Softplus,
    "mish": nn.Mish,
}


def _whole_blocks(depth: int) -> int:
    if depth < 10 or depth % 6 != 4:
        raise ValueError("the depth must be 6n + 4, such as 10, 16, 22, 28 or 34")
    return depth


Depth = Annotated[Count, AfterValidator(_whole_blocks)]


def preact_resnet18(
    info: DataInfo,
    *,
    width: Positive = 1.0,
    activation: Activation = "relu",
    shortcut: Literal["raw", "activated"] = "raw",
) -> nn.Module:
    """PreActResNet-18 with a batch norm before the pooling. `width` multiplies every layer's channels.

    `shortcut` is the input that a block's 1x1 convolution reads: Wong's is raw, and Rice's activated.
    """
    widths = scaled((64, 128, 256, 512), width)
    return _network(info, widths[0], widths, 2, activation, activate_shortcut=shortcut == "activated")


def wrn(
    info: DataInfo, *, depth: Depth = 28, width: Positive = 10.0, activation: Activation = "relu"
) -> nn.Module:
    """The wide ResNet WRN-`depth`-`width`, without dropout."""
    widths = scaled((16, 32, 64), width)
    network = _network(info, min(16, widths[0]), widths, (depth - 4) // 6, activation, activate_shortcut=True)
    for module in network.modules():
        if isinstance(module, nn.Conv2d):
            nn.init.kaiming_normal_(module.weight, mode="fan_out", nonlinearity="relu")
        elif isinstance(module, nn.Linear):
            nn.init.zeros_(module.bias)
    return network


def wrn_28_10(info: DataInfo, *, activation: Activation = "relu") -> nn.Module:
    """The wide ResNet of 28 layers, ten times as wide."""
    return wrn(info, depth=28, width=10, activation=activation)


def wrn_34_10(info: DataInfo, *, activation: Activation = "relu") -> nn.Module:
    """The wide ResNet of 34 layers, ten times as wide."""
    return wrn(info, depth=34, width=10, activation=activation)


def _network(
    info: DataInfo,
    stem: int,
    widths: Sequence[int],
    blocks: int,
    activation: Activation,
    activate_shortcut: bool,
) -> nn.Module:
    inputs = stem
    layers: list[nn.Module] = [nn.Conv2d(info.channels, stem, 3, padding=1, bias=False)]
    for stage, channels in enumerate(widths):
        for stride in (stage_stride(info, stage), *[1] * (blocks - 1)):
            layers.append(_Block(inputs, channels, stride, activation, activate_shortcut))
            inputs = channels
    head = (nn.BatchNorm2d(inputs), _ACTIVATIONS[activation](), pooled_head(inputs, info.classes))
    return nn.Sequential(*layers, *head)


class _Block(nn.Module):
    """Where the shape changes, a 1x1 convolution takes the block's input, or its activated input."""

    def __init__(
        self, inputs: int, channels: int, stride: int, activation: Activation, activate_shortcut: bool
    ) -> None:
        super().__init__()
        self.stride, self.activate_shortcut = stride, activate_shortcut
        self.activation = _ACTIVATIONS[activation]()
        self.bn = nn.BatchNorm2d(inputs)
        self.first = ConvBN(inputs, channels, 3, stride=stride)
        self.second = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        same_shape = stride == 1 and inputs == channels
        self.shortcut = None if same_shape else nn.Conv2d(inputs, channels, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = self.activation(self.bn(x))
        if self.shortcut is not None:
            x = self.shortcut(subsampled(activated if self.activate_shortcut else x, self.stride))
        return self.second(self.activation(self.first(activated))) + x
