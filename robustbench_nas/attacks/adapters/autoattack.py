"""The original AutoAttack (Croce and Hein 2020), whose figures compare with RobustBench's."""

import logging
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.adapters.common import (
    NORM_NAMES,
    count_classes,
    fall_back_to_margins,
    without_nan,
)
from robustbench_nas.attacks.protocol import Findings, Pool
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import AttackFamily
from robustbench_nas.core.threat import NORMS, ThreatModel

_SMALLEST_L2_SIDE = 5  # its L2 Square starts from five tiles a side
# Its warnings cite a file that users don't have, and the evaluator gives the same ones.
_SILENT = logging.Logger("auto-attack", logging.CRITICAL)


@dataclass(frozen=True, kw_only=True)
class AutoAttack:
    """The original: APGD-CE, APGD-T, FAB-T and Square, or its version for random models."""

    threats = NORMS
    family: ClassVar[AttackFamily] = "suite"
    passes: ClassVar[float] = 4300
    needs_the_original: ClassVar[bool] = True
    rand: bool = False
    """The version `rand`: APGD-CE and APGD-DLR, on gradients that it averages over 20 passes."""

    @property
    def averages_itself(self) -> bool:
        return self.rand

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        return self.attack_pool(Pool(model, x, y, threat, generator, batch_size=len(x))).x_adv

    def attack_pool(self, pool: Pool) -> Findings:
        original = _configured(pool, "rand" if self.rand else "standard")
        stages = original.attacks_to_run
        x_adv, rows = pool.x.clone(), torch.arange(len(pool.x), device=pool.x.device)
        broken = {}
        # Each stage reseeds itself, so running them one by one changes nothing.
        for index, stage in enumerate(stages):
            if not len(rows):
                break
            original.attacks_to_run = [stage]
            x, y = pool.x[rows], pool.y[rows]
            found, predicted = original.run_standard_evaluation(x, y, batch_size=pool.batch_size)
            x_adv[rows] = without_nan(found, x)
            fooled = (predicted != y) & ~found.flatten(1).isnan().any(1)
            rows, broken[stage] = rows[~fooled], int(fooled.sum())
            pool.progress((index + 1) / len(stages))
        return Findings(x_adv, gradient_free_only=broken.get("square", 0))


def _configured(pool: Pool, version: str) -> Any:
    import pyautoattack

    threat, classes = pool.threat, count_classes(pool.model, pool.x)
    if threat.norm == "l2" and min(pool.x.shape[2:]) < _SMALLEST_L2_SIDE:
        raise InputError(
            f"In l2, autoattack needs images of at least {_SMALLEST_L2_SIDE} pixels a side. Use cascade."
        )
    original = pyautoattack.AutoAttack(
        pool.model,
        norm=NORM_NAMES[threat.norm],
        eps=threat.eps,
        version=version,
        device=pool.x.device,
        seed=pool.generator.seed % 2**32,
    )
    original.logger = original.apgd.logger = original.apgd_targeted.logger = _SILENT
    for targeted in (original.apgd_targeted, original.fab):
        targeted.n_target_classes = min(targeted.n_target_classes, classes - 1)
    for apgd in (original.apgd, original.apgd_targeted):
        fall_back_to_margins(apgd, classes)
    return original
