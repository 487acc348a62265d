"""Published checkpoints that the benchmarks attack. Each takes pixels in [0, 1]."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from robustbench_nas.data.datasets import data_folder, open_dataset, resolve_dataset
from robustbench_nas.models.normalize import Normalized

CHECKPOINTS = {
    "fast": "fast_adversarial_mnist_fgsm.pth",  # Wong, Rice and Kolter 2020
    "convex": "convex_adversarial_mnist.pth",  # Wong and Kolter 2018
    "wk17a": "mipverify_mnist_wk17a.pth",  # The same authors' network, as Tjeng et al. 2019 verified it
    "trades": "trades_mnist_smallcnn.pt",  # Zhang et al. 2019
    "resnet2b": "abcrown_cifar10_resnet2b.pth",  # alpha-beta-CROWN
    "resnet20": "resnet20_pgd.pth",  # trained with PGD
    "resnet20-pni": "resnet20_pni.pth",  # He, Rakin and Fan 2019; it is random
}
DATASETS = {
    "fast": "mnist",
    "convex": "mnist",
    "wk17a": "mnist",
    "trades": "mnist",
    "resnet2b": "cifar10",
    "resnet20": "cifar10",
    "resnet20-pni": "cifar10",
}


def small_mnist() -> nn.Module:
    """The network of "fast", "convex" and "wk17a"."""
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Conv2d(16, 32, 4, stride=2, padding=1), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 100), nn.ReLU(), nn.Linear(100, 10)),
    )


class TradesMNIST(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        convs = enumerate([(1, 32), (32, 32), (32, 64), (64, 64)], 1)
        linears = enumerate([(64 * 4 * 4, 200), (200, 200), (200, 10)], 1)
        self.feature_extractor = nn.ModuleDict({f"conv{i}": nn.Conv2d(*sizes, 3) for i, sizes in convs})
        self.classifier = nn.ModuleDict({f"fc{i}": nn.Linear(*sizes) for i, sizes in linears})

    def forward(self, x: Tensor) -> Tensor:
        for index, conv in enumerate(self.feature_extractor.values()):
            x = conv(x).relu()
            if index % 2:
                x = nn.functional.max_pool2d(x, 2)
        first, second, last = self.classifier.values()
        return last(second(first(x.flatten(1)).relu()).relu())


class _Block(nn.Module):
    def __init__(self, inputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, 16, 3, stride, padding=1)
        self.conv2 = nn.Conv2d(16, 16, 3, padding=1)
        self.shortcut = nn.Sequential(nn.Conv2d(inputs, 16, 1, stride)) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.conv2(self.conv1(x).relu()) + self.shortcut(x)).relu()


class ResNet2B(nn.Module):
    """It expects normalised input."""

    mean, std = (0.4914, 0.4822, 0.4465), (0.2471, 0.2435, 0.2616)

    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 8, 3, stride=2, padding=1)
        self.layer1 = nn.Sequential(_Block(8, stride=2), _Block(16, stride=1))
        self.linear1 = nn.Linear(16 * 8 * 8, 100)
        self.linear2 = nn.Linear(100, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.linear1(self.layer1(self.conv1(x).relu()).flatten(1)).relu())


class _BasicBlock(nn.Module):
    """A block that halves the size doubles the width. Its shortcut then subsamples and appends zeros."""

    def __init__(self, width: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.body = nn.Sequential(
            *_conv_bn(width // stride, width, stride), nn.ReLU(), *_conv_bn(width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        residual = self.body(x)
        if self.stride > 1:
            x = x[..., :: self.stride, :: self.stride]
            x = torch.cat([x, torch.zeros_like(x)], 1)
        return (x + residual).relu()


def _conv_bn(inputs: int, outputs: int, stride: int = 1) -> tuple[nn.Module, nn.Module]:
    return nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)


def resnet20() -> nn.Module:
    """He et al.'s (2016) CIFAR-10 network, in plain layers as a user would write it."""
    strides = {16: (1, 1, 1), 32: (2, 1, 1), 64: (2, 1, 1)}
    blocks = [_BasicBlock(width, stride) for width in strides for stride in strides[width]]
    return nn.Sequential(
        *_conv_bn(3, 16), nn.ReLU(), *blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)
    )


class _WeightNoise(nn.Module):
    """Parametric noise injection: each pass draws new weights around the trained ones."""

    def __init__(self, strength: Tensor) -> None:
        super().__init__()
        self.register_buffer("strength", strength)

    def forward(self, weight: Tensor) -> Tensor:
        return weight + self.strength * weight.std() * torch.randn_like(weight)


def _resnet20_with(weights: dict[str, Tensor]) -> nn.Module:
    """The files have other names for the same tensors, in the same order."""
    model, strengths = resnet20(), [weights.pop(name) for name in list(weights) if name.endswith("alpha_w")]
    model.load_state_dict(dict(zip(model.state_dict(), weights.values(), strict=True)))
    layers = [layer for layer in model.modules() if isinstance(layer, nn.Conv2d | nn.Linear)]
    for layer, strength in zip(layers, strengths, strict=True) if strengths else ():
        register_parametrization(layer, "weight", _WeightNoise(strength))
    return model


def published(*, name: str) -> nn.Module:
    """For the command line, as `reference_models.py:published:name=resnet20`. It reads RBNAS_DATA_DIR."""
    return load_reference(name, data_folder(None))


def load_reference(name: str, data_dir: Path) -> nn.Module:
    """The model called `name`, with its weights from `data_dir`/checkpoints, in eval mode."""
    weights = torch.load(Path(data_dir, "checkpoints", CHECKPOINTS[name]), "cpu", weights_only=True)
    if name.startswith("resnet20"):
        return _resnet20_with(weights).eval()
    model = {"trades": TradesMNIST, "resnet2b": ResNet2B}.get(name, small_mnist)()
    weights = weights.get("state_dict", weights)
    model.load_state_dict(weights)
    return (Normalized(model, model.mean, model.std) if isinstance(model, ResNet2B) else model).eval()


def first_test_images(dataset: str, data_dir: Path, count: int) -> tuple[Tensor, Tensor]:
    images = open_dataset(resolve_dataset(dataset), data_dir).load("test")
    return images.batch(torch.arange(min(count, len(images))), "cpu"), images.labels[:count]


def reference_case(name: str, data_dir: Path, count: int) -> tuple[nn.Module, Tensor, Tensor]:
    """The model called `name`, and the first `count` test images of its dataset with their labels."""
    return load_reference(name, data_dir), *first_test_images(DATASETS[name], data_dir, count)
