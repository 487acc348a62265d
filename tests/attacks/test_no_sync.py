"""Meta tensors have no values, so code that waits for one fails on them."""

import pytest
import torch

from robustbench_nas.attacks import square
from robustbench_nas.attacks.apgd import auto_ascend
from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.best_iterate import BestIterate
from robustbench_nas.attacks.losses import log_odds
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.threat import ThreatModel
from tests.attacks.linear import linear_problem


@pytest.mark.slow  # meta kernels take seconds to import
@pytest.mark.parametrize(("norm", "eps"), [("linf", 0.1), ("l2", 0.1), ("l0", 2), ("patch", 2)])
def test_no_step_reads_a_value_back(norm, eps):
    model, x, y = (item.to("meta") for item in linear_problem(3, count=2))
    threat, generator = ThreatModel.parse(eps, norm), ImageGenerator(0, torch.arange(2, device="meta"))
    best = BestIterate(x)
    loss = best.watch(model, y, log_odds)
    if threat.kind.order:
        auto_ascend(loss, x, threat, generator, steps=2)
    ends = [
        best.points,
        ascend(loss, x, x, threat, steps=2, step=0.1, momentum=1.0),
        square.search(model, x, y, x, threat, generator, [0.1, 0.2], proposals=2).points,
    ]
    assert all(end.is_meta and end.shape == x.shape for end in ends)
