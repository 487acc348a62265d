"""Running one attack on a model, checking what it returns, and keeping each image's outcome."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import get_args

import torch
from torch import Tensor, nn

from robustbench_nas.attacks.protocol import Attack, Findings, Pool, PoolAttack
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.results import AttackFamily, Caveat, Outcome
from robustbench_nas.core.stopwatch import Stopwatch
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.core.verdict import GRADIENT_FREE_GAIN
from robustbench_nas.data.images import Images
from robustbench_nas.evaluation.batching import pooled
from robustbench_nas.evaluation.session import Session, opened
from robustbench_nas.evaluation.subject import GradientWatch, Subject, nan_caveats
from robustbench_nas.plugins.components import create
from robustbench_nas.plugins.objects import label

_FAMILIES = [family for family in get_args(AttackFamily) if family not in ("clean", "transfer")]

Receiver = Callable[[Tensor, Tensor], None]
"""Takes the rows of images that an attack broke, and their adversarial versions, on the CPU."""


def run_attack(
    model: nn.Module,
    images: Images,
    attack: Component,
    threat: ThreatModel,
    *,
    seed: int,
    device: torch.device,
    batch_size: int | None = None,
    source: nn.Module | None = None,
    see_through: bool = True,
    stand_in: nn.Module | None = None,
    progress: Callable[[float], None] = lambda _: None,
    receive: Receiver | None = None,
    stopwatch: Stopwatch | None = None,
) -> Outcome:
    """Which images `model` classifies correctly both clean and attacked.

    With `source`, the attack sees that model instead. `progress` gets the share done so far.
    """
    opening = partial(
        opened,
        images=images,
        threat=threat,
        seed=seed,
        device=device,
        batch_size=batch_size,
        see_through=see_through,
    )
    with ExitStack() as stack:
        session = stack.enter_context(opening(model, stand_in=stand_in))
        other = None if source is None else stack.enter_context(opening(source))
        return attack_in(
            session, attack, source=other, progress=progress, receive=receive, stopwatch=stopwatch
        )


def attack_in(
    session: Session,
    attack: Component,
    *,
    source: Session | None = None,
    progress: Callable[[float], None] = lambda _: None,
    receive: Receiver | None = None,
    stopwatch: Stopwatch | None = None,
    watch: GradientWatch | None = None,
) -> Outcome:
    """`run_attack` on a model that has been examined already."""
    plugin, total = create("attacks", attack), len(session.images)
    caveats = setting_caveats(plugin, session.threat)
    target, target_caveats = (source or session).target_for(plugin)
    target.gradient_watch = watch
    # An image that only just fools the model serves its verdict, but transfers badly.
    target.drops_fooled = (
        source is None and receive is None and session.subject.may_drop_fooled(session.device)
    )
    seed = derive_seed(session.seed, "attack", attack.name)
    trial = _Trial(
        label(attack.name), plugin, target, session.subject, session.threat, seed, stopwatch or Stopwatch()
    )
    clean, tally = session.clean.correct, _Tally()
    correct: list[bool] = []
    with session.seeded():
        for rows, x, y in pooled(session.images, session.device):
            advance = partial(_report_share, progress, len(correct), len(rows), total)
            run = partial(trial.run, x, y, clean[rows].to(x.device), rows.to(x.device), advance)
            result = session.batch.fit(run)
            correct += result.correct.tolist()
            tally.add(result)
            if receive is not None:
                receive(rows[result.broken.cpu()], result.findings.x_adv[result.broken].cpu())
            advance(1.0)
    own_gradients = source is None
    return Outcome(
        attack=describe(attack),
        family=getattr(plugin, "family", "other") if own_gradients else "transfer",
        images=total,
        correct=Outcome.pack(correct),
        warnings=(*caveats, *(target_caveats if own_gradients else ()), *tally.caveats(total, own_gradients)),
    )


def setting_caveats(attack: Attack, threat: ThreatModel) -> list[Caveat]:
    """An attack's warnings about its own settings. One that cannot serve `threat` raises InputError."""
    if (family := getattr(attack, "family", "other")) not in _FAMILIES:
        raise PluginError(f"An attack's family is one of {', '.join(_FAMILIES)}, not {family!r}.")
    return list(attack.caveats(threat)) if hasattr(attack, "caveats") else []


def describe(attack: Component) -> str:
    options = ",".join(f"{key}={value}" for key, value in attack.options.items() if value is not None)
    return f"{attack.name}:{options}" if options else attack.name


def _report_share(progress: Callable[[float], None], done: int, size: int, total: int, share: float) -> None:
    progress((done + share * size) / total)


@dataclass(frozen=True)
class _PoolResult:
    correct: Tensor
    broken: Tensor
    nans: int
    findings: Findings


@dataclass(frozen=True)
class _Trial:
    name: str
    attack: Attack
    attacked: Subject
    judged: Subject
    threat: ThreatModel
    seed: int
    stopwatch: Stopwatch

    def run(
        self,
        x: Tensor,
        y: Tensor,
        clean: Tensor,
        ids: Tensor,
        progress: Callable[[float], None],
        batch_size: int,
    ) -> _PoolResult:
        if not clean.any():
            return _PoolResult(clean, clean, 0, Findings(x))
        generator = ImageGenerator(self.seed, ids[clean])
        # Indexing copies, so an attack that writes to its arguments cannot move the ball.
        pool = Pool(self.attacked, x[clean], y[clean], self.threat, generator, batch_size, progress)
        x_adv, correct = x.clone(), clean.clone()
        with self.stopwatch.lap(len(pool.x)):
            found = self._propose(pool)
            x_adv[clean] = self._allowed(found.x_adv, x[clean])
        correct[clean], nan, _ = self.judged.judge(x_adv[clean], y[clean], batch_size)
        findings = Findings(x_adv, found.gradient_free_only, found.gradients_useless)
        return _PoolResult(correct, clean & ~correct, int(nan.sum()), findings)

    def _propose(self, pool: Pool) -> Findings:
        if isinstance(self.attack, PoolAttack):
            return self.attack.attack_pool(pool)
        proposals = []
        for start in range(0, len(pool.x), pool.batch_size):
            pool.progress(start / len(pool.x))
            rows = slice(start, start + pool.batch_size)
            x, generator = pool.x[rows].clone(), pool.generator.fork(rows=rows)
            proposals.append(
                self._shaped(self.attack(pool.model, x, pool.y[rows], self.threat, generator), x)
            )
        return Findings(torch.cat(proposals))

    def _shaped(self, x_adv: object, x: Tensor) -> Tensor:
        if not isinstance(x_adv, Tensor) or x_adv.shape != x.shape:
            found = (
                f"shape {tuple(x_adv.shape)}" if isinstance(x_adv, Tensor) else f"a {type(x_adv).__name__}"
            )
            raise PluginError(
                f"The attack {self.name!r} returned {found} for images of shape {tuple(x.shape)}."
            )
        return x_adv.detach().to(x)

    def _allowed(self, proposal: Tensor, x: Tensor) -> Tensor:
        x_adv = self._shaped(proposal, x)
        outside = ~self.threat.allows(x_adv, x)
        if outside.any():
            raise PluginError(
                f"The attack {self.name!r} returned {int(outside.sum())} of {len(x)} images outside the "
                f"threat model ({self.threat}, pixels in [0, 1]). Its images moved by up to "
                f"{self.threat.size(x_adv - x).max():g}, with pixels from {x_adv.min():g} to {x_adv.max():g}."
            )
        return x_adv


@dataclass
class _Tally:
    nans: int = 0
    gradient_free_only: int = 0
    gradients_useless: bool = False

    def add(self, result: _PoolResult) -> None:
        self.nans += result.nans
        self.gradient_free_only += result.findings.gradient_free_only
        self.gradients_useless |= result.findings.gradients_useless

    def caveats(self, images: int, own_gradients: bool) -> list[Caveat]:
        caveats = nan_caveats(self.nans, "attacked")
        if own_gradients and self.gradients_useless:
            message = (
                "The model's gradients are useless to an attacker, so the gradient-free attack decided. "
                "It is weaker than an attack designed for this model: the true robustness may be much lower."
            )
            caveats.append(Caveat(code="useless-gradients", message=message))
        elif own_gradients and self.gradient_free_only > max(1, GRADIENT_FREE_GAIN * images):
            message = (
                f"The gradient-free Square attack broke {self.gradient_free_only} of the {images} images "
                "after the gradient attacks had failed on them. The model's gradients mislead attacks, so "
                "its true robustness may be lower still."
            )
            caveats.append(Caveat(code="gradient-masking", message=message))
        return caveats
