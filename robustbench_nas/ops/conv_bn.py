"""A convolution and its batch norm, which become one convolution in eval mode."""

from torch import Tensor, nn
from torch.nn import functional as F

from robustbench_nas.ops.strided import make_safe_for_channels_last, subsampled
from robustbench_nas.runtime.torch_internals import is_hooked

# Folding batch norm into the kernel costs a pass over the kernel, and saves one over the output. The two are
# compared for a typical batch, so that an image's logits don't depend on the size of the batch that it is in.
_TYPICAL_BATCH = 32


class ConvBN(nn.Module):
    """A bias-free convolution whose output has the size ceil(size / stride), then batch norm."""

    def __init__(
        self, inputs: int, outputs: int, kernel: int, *, stride: int = 1, dilation: int = 1, groups: int = 1
    ) -> None:
        super().__init__()
        padding = dilation * (kernel // 2)
        self.conv = nn.Conv2d(inputs, outputs, kernel, stride, padding, dilation, groups, bias=False)
        self.bn = nn.BatchNorm2d(outputs)
        make_safe_for_channels_last(self)

    def forward(self, x: Tensor) -> Tensor:
        conv = self.conv
        # Hooks, as FLOP counters and Grad-CAM set them, fire only if the layer itself is called.
        if is_hooked(conv):
            return self.bn(conv(x))
        return conv_bn(
            x,
            conv.weight,
            self.bn,
            stride=conv.stride[0],
            padding=int(conv.padding[0]),
            dilation=conv.dilation[0],
            groups=conv.groups,
        )


def conv_bn(
    x: Tensor,
    kernel: Tensor,
    bn: nn.BatchNorm2d,
    *,
    stride: int = 1,
    padding: int = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Tensor:
    if stride > 1 and kernel.shape[2:] == (1, 1):
        x, stride = subsampled(x, stride), 1
    worth_folding = kernel.shape[1:].numel() <= _TYPICAL_BATCH * x.shape[2] * x.shape[3]
    if bn.training or bn.running_mean is None or bn.running_var is None or not worth_folding or is_hooked(bn):
        return bn(F.conv2d(x, kernel, None, stride, padding, dilation, groups))
    scale = bn.weight * (bn.running_var + bn.eps).rsqrt()
    shift = bn.bias - bn.running_mean * scale
    return F.conv2d(x, kernel * scale.view(-1, 1, 1, 1), shift, stride, padding, dilation, groups)
