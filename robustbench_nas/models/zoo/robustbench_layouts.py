"""The networks of RobustBench's zoo, with the names under which its files keep their weights."""

from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn
from torch.nn import functional as F

from robustbench_nas.ops.basic import spatial_mean

_RESNET_WIDTHS = (64, 128, 256, 512)


def network(layout: str, classes: int) -> nn.Module:
    """`layout` is a family and its sizes, such as "dm-wrn-28-10"."""
    words = layout.split("-")
    sizes = [int(word) for word in words if word.isdecimal()]
    return _FAMILIES["-".join(word for word in words if not word.isdecimal())](classes, *sizes)


def _chain(**layers: nn.Module) -> nn.Sequential:
    return nn.Sequential(OrderedDict(layers))


def _conv(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Conv2d:
    return nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)


class _SameConv(nn.Conv2d):
    """It pads as TensorFlow does, which at stride 2 is below and on the right alone."""

    def __init__(self, inputs: int, outputs: int, kernel: int, stride: int) -> None:
        super().__init__(inputs, outputs, kernel, stride, int(stride == 1), bias=False)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input if self.stride[0] == 1 else F.pad(input, [0, 1, 0, 1]))


class _Mean(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return spatial_mean(x)


class _Cosine(nn.Linear):
    """The head of Pang et al. 2020, whose features and weights both have unit length."""

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(F.normalize(input), F.normalize(self.weight))


class _Style(NamedTuple):
    """How a family builds and names its pre-activation blocks."""

    names: tuple[str, str, str, str, str]
    """Those of the first norm, the first convolution, the second of each, and the shortcut."""
    activation: Callable[[Tensor], Tensor] = F.relu
    first: Callable[[int, int, int, int], nn.Module] = _conv
    shortcut: Callable[[int, int, int], nn.Module] = lambda inputs, outputs, stride: _conv(
        inputs, outputs, 1, stride
    )
    activates_shortcut: bool = True


class _PreActivation(nn.Module):
    def __init__(self, style: _Style, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self._style = style
        layers = [
            nn.BatchNorm2d(inputs),
            style.first(inputs, outputs, 3, stride),
            nn.BatchNorm2d(outputs),
            _conv(outputs, outputs, 3),
        ]
        if inputs != outputs:
            layers.append(style.shortcut(inputs, outputs, stride))
        for name, layer in zip(style.names, layers, strict=False):
            self.add_module(name, layer)

    def forward(self, x: Tensor) -> Tensor:
        style, (norm, conv, second_norm, second_conv, *shortcut) = self._style, self.children()
        activated = style.activation(norm(x))
        if shortcut:
            x = shortcut[0](activated if style.activates_shortcut else x)
        return x + second_conv(style.activation(second_norm(conv(activated))))


class _PostActivation(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, is_bottleneck: bool) -> None:
        super().__init__()
        inner = outputs // 4
        convs = (
            [_conv(inputs, inner, 1), _conv(inner, inner, 3, stride), _conv(inner, outputs, 1)]
            if is_bottleneck
            else [_conv(inputs, outputs, 3, stride), _conv(outputs, outputs, 3)]
        )
        for number, conv in enumerate(convs, start=1):
            self.add_module(f"conv{number}", conv)
            self.add_module(f"bn{number}", nn.BatchNorm2d(conv.out_channels))
        projection = [_conv(inputs, outputs, 1, stride), nn.BatchNorm2d(outputs)] if inputs != outputs else []
        self.shortcut = nn.Sequential(*projection)

    def forward(self, x: Tensor) -> Tensor:
        layers, branch = list(self.children())[:-1], x
        for place, (conv, norm) in enumerate(zip(layers[::2], layers[1::2], strict=True)):
            branch = norm(conv(branch.relu() if place else branch))
        return (branch + self.shortcut(x)).relu()


def _stages(
    block: Callable[[int, int, int], nn.Module], inputs: int, widths: Sequence[int], depths: Sequence[int]
) -> Iterator[nn.Sequential]:
    for place, (width, depth) in enumerate(zip(widths, depths, strict=True)):
        yield nn.Sequential(
            block(inputs, width, 2 if place else 1), *(block(width, width, 1) for _ in range(depth - 1))
        )
        inputs = width


def _wide_stages(style: _Style, depth: int, width: int) -> Iterator[nn.Sequential]:
    return _stages(
        partial(_PreActivation, style), 16, [16 * width, 32 * width, 64 * width], [(depth - 4) // 6] * 3
    )


def _wrn(classes: int, depth: int, width: int, *, has_cosine_head: bool = False) -> nn.Module:
    stages = _wide_stages(_Style(("bn1", "conv1", "bn2", "conv2", "convShortcut")), depth, width)
    return _chain(
        conv1=_conv(3, 16, 3),
        **{f"block{number}": _chain(layer=stage) for number, stage in enumerate(stages, start=1)},
        bn1=nn.BatchNorm2d(64 * width),
        relu=nn.ReLU(),
        pool=_Mean(),
        fc=_Cosine(64 * width, classes, bias=False) if has_cosine_head else nn.Linear(64 * width, classes),
    )


def _deepmind_head(inputs: int, classes: int) -> dict[str, nn.Module]:
    return {
        "batchnorm": nn.BatchNorm2d(inputs),
        "silu": nn.SiLU(),
        "pool": _Mean(),
        "logits": nn.Linear(inputs, classes),
    }


def _deepmind_wrn(classes: int, depth: int, width: int) -> nn.Module:
    style = _Style(("batchnorm_0", "conv_0", "batchnorm_1", "conv_1", "shortcut"), F.silu, _SameConv)
    stages = nn.Sequential(*(_chain(block=stage) for stage in _wide_stages(style, depth, width)))
    return _chain(init_conv=_conv(3, 16, 3), layer=stages, **_deepmind_head(64 * width, classes))


def _deepmind_preact(classes: int, depth: int) -> nn.Module:
    names = ("batchnorm_0", "conv_2d_1", "batchnorm_1", "conv_2d_2", "shortcut")
    style = _Style(
        names, F.silu, _SameConv, lambda inputs, outputs, stride: _SameConv(inputs, outputs, 3, stride), False
    )
    stages = _stages(partial(_PreActivation, style), 64, _RESNET_WIDTHS, [(depth - 2) // 8] * 4)
    layers = {f"layer_{number}": stage for number, stage in enumerate(stages)}
    return _chain(conv_2d=_conv(3, 64, 3), **layers, **_deepmind_head(512, classes))


def _preact(classes: int, depth: int, *, is_normed: bool = False) -> nn.Module:
    style = _Style(
        ("bn1", "conv1", "bn2", "conv2", "shortcut"),
        shortcut=lambda inputs, outputs, stride: nn.Sequential(_conv(inputs, outputs, 1, stride)),
        activates_shortcut=is_normed,
    )
    stages = _stages(partial(_PreActivation, style), 64, _RESNET_WIDTHS, [(depth - 2) // 8] * 4)
    layers: dict[str, nn.Module] = {f"layer{number}": stage for number, stage in enumerate(stages, start=1)}
    layers |= {"bn": nn.BatchNorm2d(512), "relu": nn.ReLU()} if is_normed else {}
    return _chain(conv1=_conv(3, 64, 3), **layers, pool=_Mean(), linear=nn.Linear(512, classes))


def _resnet(classes: int, depth: int) -> nn.Module:
    is_deep = depth == 50
    widths = [width * (4 if is_deep else 1) for width in _RESNET_WIDTHS]
    stages = _stages(
        partial(_PostActivation, is_bottleneck=is_deep), 64, widths, (3, 4, 6, 3) if is_deep else (2,) * 4
    )
    return _chain(
        conv1=_conv(3, 64, 3),
        bn1=nn.BatchNorm2d(64),
        relu=nn.ReLU(),
        **{f"layer{number}": stage for number, stage in enumerate(stages, start=1)},
        pool=_Mean(),
        linear=nn.Linear(widths[-1], classes),
    )


_FAMILIES: dict[str, Callable[..., nn.Module]] = {
    "wrn": _wrn,
    "wrn-cosine": partial(_wrn, has_cosine_head=True),
    "dm-wrn": _deepmind_wrn,
    "dm-preact": _deepmind_preact,
    "preact": _preact,
    "preact-normed": partial(_preact, is_normed=True),
    "resnet": _resnet,
}
