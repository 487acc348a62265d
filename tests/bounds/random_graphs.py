"""Seeded random graphs, with branches, reuse and products, against brute force on tiny images.

For many more than the tests try: python -m tests.bounds.random_graphs FIRST_SEED LAST_SEED
"""

import random
import sys
from collections import Counter

import torch
from torch import nn
from torch.nn import functional as F

from robustbench_nas.bounds.narrowing import narrowed
from robustbench_nas.bounds.propagation import Bounds
from robustbench_nas.bounds.proving import Prover, _with_tuned_slopes
from robustbench_nas.bounds.tracing import trace
from robustbench_nas.core.threat import ThreatModel
from tests.bounds.networks import ACTIVATIONS, MORE_ACTIVATIONS, in_columns

CHANNELS, IMAGES, CLASSES, GRID = 3, 4, 3, 13
PAIRS = [
    torch.add,
    torch.mul,
    lambda a, b: a * b.sigmoid(),
    lambda a, b: a * b.mean((2, 3), keepdim=True).tanh(),
    lambda a, b: torch.sub(a, b, alpha=0.5),
    lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
    lambda a, b: a.clone().mul_(b),
]
MOVES = [
    lambda a: F.max_pool2d(a, 3, 1, 1),
    lambda a: F.max_pool2d(F.pad(a, (0, 1, 0, 1)), 2, 1),
    lambda a: F.avg_pool2d(a, 3, 1, 1),
    lambda a: a - F.adaptive_max_pool2d(a, 1),
    lambda a: a.flip(1).transpose(2, 3),
    lambda a: 0.3 - 1.5 * a,
]
# In two seeds of five these follow some steps. They are drawn last, so that the other steps stay.
EXTRAS = [
    *MORE_ACTIVATIONS,
    lambda a: a.clamp(min=torch.linspace(-0.5, 0.5, CHANNELS).view(-1, 1, 1)),
    lambda a: F.pad(a, (1, -1, 0, 0, 0, 0, 0, 0), value=-0.4),
    lambda a: torch.stack([a, a.flip(1).relu()], 2).mean(2),
    lambda a: a.repeat(1, 2, 1, 1)[:, 1 : 1 + CHANNELS],
    lambda a: in_columns(a, torch.arange(1.0, 1 + a.shape[3] ** 2).view(-1, a.shape[3]).cos() / a.shape[3]),
]


class RandomGraph(nn.Module):
    """Each step reads any earlier tensors. All have one shape, and the head reads the last few."""

    def __init__(self, seed):
        super().__init__()
        draw = random.Random(seed)
        torch.manual_seed(seed)
        # A quarter see a whole image through convolutions, so that their bounds are made from patches.
        self.shape, side = ((1, 7, 7), 7) if seed % 4 == 3 else ((1, 1, 2), draw.choice([1, 2, 3]))
        spread = nn.Flatten(), nn.Linear(2, CHANNELS * side**2), nn.Unflatten(1, (CHANNELS, side, side))
        self.stem = nn.Conv2d(1, CHANNELS, 3, padding=1) if side == 7 else nn.Sequential(*spread)
        self.layers, self.steps = nn.ModuleList(), []
        for count in range(1, draw.randint(4, 10)):
            kind = draw.choice(["layer", "activation", "pair", "move", "layer", "activation", "pair"])
            sources = [max(draw.randrange(count), draw.randrange(count)), draw.randrange(count)]
            self.steps.append((self._step(kind, draw, side), sources[: 1 + (kind == "pair")]))
        share = 0.4 if seed % 5 < 2 else 0
        self.extras = [draw.choice(EXTRAS) if draw.random() < share else lambda a: a for _ in self.steps]
        self.head = nn.Linear(3 * CHANNELS * side**2, CLASSES)
        for weight in self.eval().requires_grad_(False).parameters():
            weight.mul_(2.5)

    def _step(self, kind, draw, side):
        if kind == "activation":
            activation = draw.choice([torch.relu, draw.choice(ACTIVATIONS)])
            return lambda a: activation(a.clone() if getattr(activation, "inplace", False) else a)
        if kind != "layer":
            return draw.choice(PAIRS if kind == "pair" else MOVES)
        norm = nn.BatchNorm2d(CHANNELS)
        nn.init.normal_(norm.weight, std=0.5), nn.init.normal_(norm.running_mean)
        convolutions = [nn.Conv2d(CHANNELS, CHANNELS, size, padding=size // 2) for size in (1, 3)]
        self.layers.append(draw.choice([*convolutions, nn.Linear(side, side), norm]))
        return self.layers[-1]

    def forward(self, x):
        values = [self.stem(x - 0.5)]
        for (step, sources), extra in zip(self.steps, self.extras, strict=True):
            values.append(extra(step(*(values[source] for source in sources))))
        return self.head(torch.cat(values[-3:], 1).flatten(1))


def allowed_points(model, x, threat):
    """Of shape (images, points, ...): a grid over two pixels, or else corners, the steepest among them."""
    if x[0].numel() == 2:
        moves = torch.cartesian_prod(*[torch.linspace(-1, 1, GRID)] * 2).view(1, -1, *x.shape[1:])
    else:
        slopes = torch.autograd.functional.jacobian(lambda point: model(point).diff().sum(0), x).transpose(
            0, 1
        )
        moves = torch.cat([slopes, -slopes, torch.randn(len(x), 20, *x.shape[1:])], 1)
        moves = threat.steepest(moves.flatten(0, 1)).view_as(moves)
    points = x[:, None] + threat.eps * moves
    return threat.project(points.flatten(0, 1), x.repeat_interleave(points.shape[1], 0)).view_as(points)


def trial(seed):
    """Counts of what was proved, of what brute force broke, and of the faults, in all three norms."""
    model, counts = RandomGraph(seed), Counter()
    x = torch.rand(IMAGES, *model.shape)
    model.head.bias -= model(x).mean(0)
    graph, y = trace(model, x), model(x).argmax(1)
    torch.testing.assert_close(graph.values(x)[-1], model(x), atol=1e-3, rtol=1e-3)
    rows = (torch.eye(CLASSES)[(y + 1) % CLASSES] - torch.eye(CLASSES)[y])[:, None]
    for norm, scale in (("linf", 1), ("l2", x[0].numel() ** 0.4), ("l1", x[0].numel() ** 0.6)):
        threat = ThreatModel.parse(
            scale * 10 ** float(torch.empty(()).uniform_(-1.8, -0.4)) / x.shape[2], norm
        )
        points = allowed_points(model, x, threat)
        with torch.no_grad():
            logits = model(points.flatten(0, 1)).unflatten(0, points.shape[:2])
            prover, bounds = Prover(graph, threat), Bounds.of(graph, x, threat, 2**19, narrowed)
            proved = prover.by_intervals(x, y) | prover.by_linear_bounds(x, y)
            highest = bounds.highest(len(graph.rules), rows)[:, 0].minimum(_with_tuned_slopes(bounds, rows))
            outside = [
                (
                    (values.unflatten(0, points.shape[:2]) - box.middle[:, None]).abs() > box.radius[:, None]
                ).any()
                for box, values in zip(bounds.boxes, graph.values(points.flatten(0, 1)), strict=True)
            ]
        broken = (logits.argmax(2) != y[:, None]).any(1)
        counts[f"proved in {norm}"] += int(proved.sum())
        counts[f"broken in {norm}"] += int(broken.sum())
        counts["false proofs"] += int((proved & broken).sum())
        # A false bound shows a fault long before it happens to give a false proof.
        counts["false bounds"] += int(sum(outside) + ((logits * rows).sum(2).amax(1) > highest).sum())
    return counts


def trials(seeds):
    """The summed counts, and the seeds with a fault."""
    found = {seed: trial(seed) for seed in seeds}
    faulty = [seed for seed, counts in found.items() if counts["false proofs"] or counts["false bounds"]]
    return sum(found.values(), Counter()), faulty


if __name__ == "__main__":
    torch.set_num_threads(1)
    counts, faulty = trials(range(int(sys.argv[1]), int(sys.argv[2]) + 1))
    print(dict(sorted(counts.items())), "Seeds with a fault:", faulty)
    sys.exit(bool(faulty))
