"""Small networks that together make every call that has a rule."""

import torch
from torch import nn
from torch.nn import functional as F

SHAPE = (2, 12, 12)
ACTIVATIONS = [
    *(
        nn.ReLU(inplace=True),
        nn.LeakyReLU(0.2),
        nn.ReLU6(),
        nn.Hardtanh(-0.3, 0.2),
        nn.Hardsigmoid(),
        nn.Hardswish(),
    ),
    *(
        nn.Sigmoid(),
        nn.Tanh(),
        nn.Softplus(3),
        nn.ELU(1.5),
        nn.SELU(),
        nn.SiLU(inplace=True),
        nn.GELU(),
        nn.GELU("tanh"),
    ),
    *(nn.Mish(), torch.abs, lambda x: x.clamp(min=0.1), lambda x: x.clamp_min(-0.1)),
]
# A longer `ACTIVATIONS` would change the graph that each seed gives in random_graphs.py.
MORE_ACTIVATIONS = [
    lambda x: x.clamp_max(0.3),
    lambda x: x.clamp(torch.tensor([-0.2]), torch.tensor(0.5)),
    lambda x: x**2,
]
# Each takes and gives four channels.
MIDDLES = {
    "max pool": lambda net, x: F.max_pool2d(x, 2),
    "overlapping max pool": lambda net, x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "dilated max pool": lambda net, x: F.max_pool2d(x, (2, 3), (1, 2), dilation=2),
    "adaptive max pool": lambda net, x: F.adaptive_max_pool2d(x[:, :, :6, :6], (3, 1)),
    "split": lambda net, x: torch.cat([*x.split([1, 3], 1)[::-1]], 1) * torch.cat(x.chunk(2, -1)[::-1], -1),
    "average pools": lambda net, x: F.adaptive_avg_pool2d(
        F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), 5
    ),
    "residual": lambda net, x: net.grouped(x).relu().clone().add_(x) - 0.5 * net.dilated(x),
    "strided": lambda net, x: net.strided(x).relu(),
    "oblong": lambda net, x: net.oblong(x).relu(),
    "joined": lambda net, x: torch.cat([x[:, :1].relu(), torch.ones_like(x[:, :1]), -x[:, 2:]], 1),
    "moved": lambda net, x: x.permute(0, 1, 3, 2).flip(2).transpose(2, 3)[..., ::2].unsqueeze(1)[:, 0],
    "padded": lambda net, x: F.pad(
        F.pad(F.pad(x, (1, 0, 0, 1)), (1, 1, 0, 0), "reflect"), (0, 0, 2, 0), "replicate"
    ),
    "upsampled": lambda net, x: F.interpolate(x[:, :, :4, :4], scale_factor=2),
    "arithmetic": lambda net, x: (1 - x) / -3 + net.norm.bias.view(-1, 1, 1) * x.relu(),
    "gated": lambda net, x: x * x.mean((2, 3), keepdim=True).sigmoid() + x.flip(1) * x,
    "centred": lambda net, x: (x - x.mean((2, 3), keepdim=True)) * x.mean((1, 2, 3))[:, None, None, None],
    "means": lambda net, x: x.mean(2, keepdim=True).sum(3, keepdim=True).expand(-1, -1, 2, 2),
    "limits by channel": lambda net, x: x.clamp(max=net.norm.bias.abs().view(1, -1, 1, 1)),
    "framed": lambda net, x: F.pad(x, (1, 0, -1, 2, 0, 0, 0, 0), value=0.7),
    "stacked": lambda net, x: torch.stack(
        [x, torch.ones_like(x), -x.repeat(1, 1, 2, 1)[:, :, 3:15]], 3
    ).flatten(3),
    "columns": lambda net, x: in_columns(x, torch.linspace(-1, 1, 144).view(12, 12).sin()),
}


def in_columns(x, matrix):
    """Products in which the images are not the rows."""
    columns = matrix @ x.reshape(-1, len(matrix)).T + matrix[:, :1]
    rows = torch.einsum("bi,oi->bo", columns.relu().T, matrix).sub_(0.1)
    return rows.reshape(x.shape) + (x @ matrix[0])[..., None]


class Network(nn.Module):
    def __init__(self, middle, activation):
        super().__init__()
        self.middle, self.activation = middle, activation
        self.stem, self.norm, self.last = nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.Conv2d(4, 4, 1)
        self.grouped, self.dilated = (
            nn.Conv2d(4, 4, 3, padding=1, groups=2),
            nn.Conv2d(4, 4, 3, padding=2, dilation=2),
        )
        self.strided, self.oblong = nn.Conv2d(4, 4, 3, 2), nn.Conv2d(4, 4, (1, 3), (2, 1))
        self.head = nn.Sequential(
            nn.Flatten(), nn.LazyLinear(8), nn.Dropout(), nn.ReLU(), nn.Linear(8, 3, bias=False)
        )
        for values in (self.norm.weight, self.norm.bias, self.norm.running_mean):
            values.data.normal_(std=2)
        self.eval()(torch.rand(2, *SHAPE))
        self.requires_grad_(False)

    def forward(self, x):
        x = self.activation(self.norm(self.stem((x - 0.4) / 0.3)))
        return self.head(self.activation(self.last(self.middle(self, x))))
