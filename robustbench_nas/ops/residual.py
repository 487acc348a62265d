"""The frame that the Gabor and denoising ops share."""

from torch import Tensor, nn
from torch.nn import functional as F


class ResidualOp(nn.Module):
    """x + branch(x), then a bilinear resize at stride 2.

    The branch ends in `bn`, whose scale starts at zero, so that a new op is the identity.
    """

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.bn = nn.BatchNorm2d(channels)
        nn.init.zeros_(self.bn.weight)

    def branch(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.branch(x)
        return x if self.stride == 1 else _halve(x)


def _halve(x: Tensor) -> Tensor:
    height, width = x.shape[2:]
    if height % 2 == width % 2 == 0:
        return F.avg_pool2d(x, 2)  # This gives the same numbers as the resize, and is faster.
    return F.interpolate(x, ((height + 1) // 2, (width + 1) // 2), mode="bilinear")
