"""One attack on one pool of images, with checks of what it returns."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from robustbench_nas.attacks.protocol import Attack, Findings, Pool, PoolAttack
from robustbench_nas.core.errors import PluginError
from robustbench_nas.evaluation.draft import drafted
from robustbench_nas.evaluation.model_under_test import ModelUnderTest


@dataclass(frozen=True)
class Trial:
    name: str
    attack: Attack

    def run(self, pool: Pool) -> Findings:
        # The attack gets a copy, so that it cannot move the ball by writing to its arguments.
        found = self._propose(replace(pool, x=pool.x.clone(), y=pool.y.clone()))
        return replace(found, x_adv=self._allowed(found.x_adv, pool))

    def run_toward(self, pool: Pool, targets: Tensor) -> Findings:
        """For each target in turn, the attack meets a model of two classes: the target, and all the rest."""
        model, x_adv, classes = pool.model, pool.x.clone(), targets.unique().tolist()
        assert isinstance(model, ModelUnderTest)
        for index, target in enumerate(classes):
            pool.progress(index / len(classes))
            rows = (targets == target).nonzero()[:, 0]
            x, rest, generator = pool.x[rows], torch.zeros_like(rows), pool.generator.fork(rows=rows)
            with model.toward(target):
                x_adv[rows] = self.run(Pool(model, x, rest, pool.threat, generator, pool.batch_size)).x_adv
        return Findings(x_adv)

    def _propose(self, pool: Pool) -> Findings:
        if isinstance(self.attack, PoolAttack):
            return self.attack.attack_pool(pool)
        return Findings(drafted(self._by_batch, pool, pool.draft) if pool.draft else self._by_batch(pool))

    def _by_batch(self, pool: Pool) -> Tensor:
        proposals = []
        for start in range(0, len(pool.x), pool.batch_size):
            pool.progress(start / len(pool.x))
            rows = slice(start, start + pool.batch_size)
            x, generator = pool.x[rows], pool.generator.fork(rows=rows)
            proposals.append(
                self._shaped(self.attack(pool.model, x, pool.y[rows], pool.threat, generator), x)
            )
        return torch.cat(proposals)

    def _shaped(self, x_adv: object, x: Tensor) -> Tensor:
        if not isinstance(x_adv, Tensor) or x_adv.shape != x.shape:
            found = (
                f"shape {tuple(x_adv.shape)}" if isinstance(x_adv, Tensor) else f"a {type(x_adv).__name__}"
            )
            raise PluginError(
                f"The attack {self.name!r} returned {found} for images of shape {tuple(x.shape)}."
            )
        return x_adv.detach().to(x)

    def _allowed(self, proposal: Tensor, pool: Pool) -> Tensor:
        x, threat = pool.x, pool.threat
        x_adv = self._shaped(proposal, x)
        outside = ~threat.allows(x_adv, x)
        if outside.any():
            raise PluginError(
                f"The attack {self.name!r} returned {int(outside.sum())} of {len(x)} images outside the "
                f"threat model ({threat}, pixels in [0, 1]). Its images moved by up to "
                f"{threat.size(x_adv - x).max():g}, with pixels from {x_adv.min():g} to {x_adv.max():g}."
            )
        return x_adv
