"""The rules by which a model turns an image into logits."""

from dataclasses import dataclass

from torch import Tensor, nn

from robustbench_nas.bounds.linear_rules import Dense
from robustbench_nas.bounds.rule import Box, Rule


@dataclass(frozen=True)
class Graph:
    """Node 0 is the image, and node i is what `rules[i - 1]` gives. The last has the logits."""

    rules: list[Rule]

    def intervals(self, image: Box, nodes: int | None = None) -> list[Box]:
        """Of the first so many nodes, without an allowance for rounding."""
        boxes = [image]
        for rule in self.rules[: None if nodes is None else nodes - 1]:
            boxes.append(rule.interval(*(boxes[value.node] for value in rule.inputs)))
        return boxes

    def values(self, x: Tensor) -> list[Tensor]:
        """What each node holds for the images `x`."""
        return [box.middle for box in self.intervals(Box(x, 0 * x))]

    def margins(self, image: Box, y: Tensor) -> Box:
        """Each logit less the true class's. A last linear layer takes that difference into its weights."""
        last = self.rules[-1] if self.rules else None
        if not isinstance(last, Dense):
            middle, radius, _ = self.intervals(image)[-1]
            others = 1 - nn.functional.one_hot(y, middle.shape[1])
            return Box(
                middle - middle.gather(1, y[:, None]), (radius + radius.gather(1, y[:, None])) * others
            )
        middle, radius = (
            part.float() for part in self.intervals(image, len(self.rules))[last.inputs[0].node][:2]
        )
        weight = last.weight.float()
        logits = last.apply(middle, weight, None if last.bias is None else last.bias.float())
        return Box(
            logits - logits.gather(1, y[:, None]),
            ((weight - weight[y, None]).abs() @ radius[..., None])[..., 0],
        )
