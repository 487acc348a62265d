"""Hand-designed networks for small images. `width` multiplies every layer's channels."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.values import Positive
from robustbench_nas.models.normalize import Normalized
from robustbench_nas.ops.basic import spatial_mean
from robustbench_nas.ops.conv_bn import ConvBN

_MADRY_LEAK = 0.1


def lenet(info: DataInfo, *, width: Positive = 1.0) -> nn.Module:
    """Madry's MNIST network: two pooled 5x5 convs and a hidden layer."""
    first, second, hidden = scaled((32, 64, 1024), width)
    pooled_area = -(-info.height // 4) * -(-info.width // 4)
    # ReLU commutes with max pooling, and has a quarter of the work after it.
    return nn.Sequential(
        nn.Conv2d(info.channels, first, 5, padding=2),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Conv2d(first, second, 5, padding=2),
        nn.MaxPool2d(2, ceil_mode=True),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(second * pooled_area, hidden),
        nn.ReLU(),
        nn.Linear(hidden, info.classes),
    )


def lenet5(info: DataInfo) -> nn.Module:
    """LeNet-5 without biases, as ME-Net has it."""
    padding = 0 if min(info.height, info.width) >= 12 else 2
    height, width = ((side // 2 + 2 * padding - 4) // 2 for side in (info.height, info.width))
    return nn.Sequential(
        *(nn.Conv2d(info.channels, 6, 5, padding=2, bias=False), nn.MaxPool2d(2), nn.ReLU()),
        *(nn.Conv2d(6, 16, 5, padding=padding, bias=False), nn.MaxPool2d(2), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(16 * height * width, 120, bias=False), nn.ReLU()),
        *(nn.Linear(120, 84, bias=False), nn.ReLU(), nn.Linear(84, info.classes, bias=False)),
    )


def wong_mnist(info: DataInfo) -> nn.Module:
    """Wong's small MNIST network: two strided 4x4 convs and a hidden layer, on plain pixels."""
    network = nn.Sequential(
        *(nn.Conv2d(info.channels, 16, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.ReLU(), nn.Flatten()),
        *(nn.Linear(32 * (info.height // 4) * (info.width // 4), 100), nn.ReLU()),
        nn.Linear(100, info.classes),
    )
    return Normalized(network, None, None)


def madry_resnet(info: DataInfo, *, width: Positive = 1.0) -> nn.Module:
    """Madry's CIFAR-10 ResNet: three stages of five pre-activation blocks."""
    return _madry(info, scaled((16, 16, 32, 64), width))


def madry_wide_resnet(info: DataInfo, *, width: Positive = 1.0) -> nn.Module:
    """Madry's CIFAR-10 ResNet, ten times as wide."""
    stages = scaled((160, 320, 640), width)
    return _madry(info, [min(16, stages[0]), *stages])


def vgg16(info: DataInfo, *, width: Positive = 1.0) -> nn.Module:
    """VGG-16 with batch norm and one linear layer, as used on CIFAR-10."""
    layers: list[nn.Module] = []
    inputs = info.channels
    for stage, (channels, convs) in enumerate(
        zip(scaled((64, 128, 256, 512, 512), width), (2, 2, 3, 3, 3), strict=True)
    ):
        if stage_stride(info, stage) == 2:
            layers.append(nn.MaxPool2d(2, ceil_mode=True))
        for _ in range(convs):
            layers += [ConvBN(inputs, channels, 3), nn.ReLU(inplace=True)]
            inputs = channels
    return nn.Sequential(*layers, nn.MaxPool2d(2, ceil_mode=True), pooled_head(inputs, info.classes))


def resnet18(info: DataInfo, *, width: Positive = 1.0) -> nn.Module:
    """ResNet-18 with a 3x3 stem and no first pooling, as used on CIFAR-10."""
    widths = scaled((64, 128, 256, 512), width)
    inputs = widths[0]
    layers: list[nn.Module] = [ConvBN(info.channels, inputs, 3), nn.ReLU(inplace=True)]
    for stage, channels in enumerate(widths):
        layers += [
            _BasicBlock(inputs, channels, stage_stride(info, stage)),
            _BasicBlock(channels, channels, 1),
        ]
        inputs = channels
    return nn.Sequential(*layers, pooled_head(inputs, info.classes))


def _madry(info: DataInfo, widths: Sequence[int]) -> nn.Module:
    inputs = widths[0]
    layers: list[nn.Module] = [nn.Conv2d(info.channels, inputs, 3, padding=1, bias=False)]
    for stage, channels in enumerate(widths[1:]):
        layers.append(
            _PreActivationBlock(inputs, channels, stage_stride(info, stage), activate_shortcut=stage == 0)
        )
        layers += [_PreActivationBlock(channels, channels, 1) for _ in range(4)]
        inputs = channels
    return nn.Sequential(
        *layers, nn.BatchNorm2d(inputs), nn.LeakyReLU(_MADRY_LEAK), pooled_head(inputs, info.classes)
    )


def scaled(widths: Sequence[int], multiplier: float) -> list[int]:
    return [max(1, round(channels * multiplier)) for channels in widths]


def stage_stride(info: DataInfo, stage: int) -> int:
    """Each stage after the first halves the image, unless one pixel would be left for batch norm."""
    return 2 if stage > 0 and max(info.height, info.width) > 2**stage else 1


def pooled_head(inputs: int, classes: int) -> nn.Module:
    """Global average pooling, then a linear layer."""
    return _Head(inputs, classes)


class _Head(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        return super().forward(spatial_mean(input))


class _BasicBlock(nn.Module):
    def __init__(self, inputs: int, channels: int, stride: int) -> None:
        super().__init__()
        self.first = ConvBN(inputs, channels, 3, stride=stride)
        self.second = ConvBN(channels, channels, 3)
        same_shape = stride == 1 and inputs == channels
        self.shortcut = nn.Identity() if same_shape else ConvBN(inputs, channels, 1, stride=stride)

    def forward(self, x: Tensor) -> Tensor:
        return (self.second(self.first(x).relu_()) + self.shortcut(x)).relu_()


class _PreActivationBlock(nn.Module):
    """Its shortcut has no parameters: it pools, and pads with channels of zeros."""

    def __init__(self, inputs: int, channels: int, stride: int, activate_shortcut: bool = False) -> None:
        super().__init__()
        self.stride, self.added, self.activate_shortcut = stride, channels - inputs, activate_shortcut
        self.bn = nn.BatchNorm2d(inputs)
        self.first = ConvBN(inputs, channels, 3, stride=stride)
        self.second = nn.Conv2d(channels, channels, 3, padding=1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        activated = F.leaky_relu_(self.bn(x), _MADRY_LEAK)
        shortcut = activated if self.activate_shortcut else x
        if self.stride > 1:
            shortcut = F.avg_pool2d(shortcut, self.stride, ceil_mode=True)
        if self.added:
            shortcut = F.pad(shortcut, [0, 0, 0, 0, self.added // 2, self.added - self.added // 2])
        return self.second(F.leaky_relu_(self.first(activated), _MADRY_LEAK)) + shortcut
