"""Running one attack on a model, and keeping each image's outcome."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple, get_args

import torch
from torch import Tensor

from robustbench_nas.attacks.protocol import Attack, Findings, Pool
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import PluginError
from robustbench_nas.core.results import AttackFamily, Outcome, ResultWarning
from robustbench_nas.core.stopwatch import Stopwatch
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.core.verdict import GRADIENT_FREE_GAIN
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.evaluation.counting import PassCounter
from robustbench_nas.evaluation.model_under_test import ModelUnderTest, nan_warnings, noise_of
from robustbench_nas.evaluation.pools import Columns, Part, Progress, Saver, by_pool
from robustbench_nas.evaluation.session import Session
from robustbench_nas.evaluation.trial import Trial
from robustbench_nas.plugins.components import create
from robustbench_nas.plugins.objects import label

_FAMILIES = [family for family in get_args(AttackFamily) if family not in ("clean", "transfer")]
_COUNTS = ("forward", "backward", "passes_to_break")

Receiver = Callable[[Tensor, Tensor, Tensor], None]
"""A receiver takes a pool's rows, its attacked images, and whether each is broken. All are on the CPU."""


@dataclass(frozen=True, kw_only=True)
class Extras:
    """What is asked of an attack beyond its verdicts."""

    source: Session | None = None
    """The model that the attack sees instead."""
    targets: Tensor | None = None
    counts_passes: bool = False
    receive: Receiver | None = None
    needs_strong_images: bool = False
    """An image that only just fools the model serves its verdict, but transfers badly."""
    progress: Progress = lambda _: None
    saver: Saver | None = None
    stopwatch: Stopwatch = field(default_factory=Stopwatch)


class StepResult(NamedTuple):
    outcome: Outcome
    per_image: Columns
    """The columns `correct` and `predicted`, and any counts of passes."""


def attack_in(session: Session, attack: Component, extras: Extras) -> StepResult:
    """Returns which images the model classifies correctly both clean and attacked."""
    return outcome_of(session, attack, extras, attack_pools(session, attack, extras))


def attack_pools(session: Session, attack: Component, extras: Extras, rows: range | None = None) -> Columns:
    """Attacks the images, and returns what became of each. `rows` must begin and end with whole pools."""
    plugin = create("attacks", attack)
    setting_warnings(plugin, session.threat)
    target, _ = (extras.source or session).target_for(plugin)
    # Counts must not depend on the device, nor favour the built-in attacks, which alone stop early.
    takes_every_step = extras.needs_strong_images or extras.counts_passes or extras.source is not None
    target.drops_fooled = not takes_every_step and session.tested.may_drop_fooled(session.device)
    seed = derive_seed(session.seed, "attack", attack.name)
    draft = None if extras.counts_passes or extras.source else session.draft_for(plugin)
    if draft:
        draft.drops_fooled = target.drops_fooled
    work = _Work(Trial(label(attack.name), plugin), target, draft, session, seed, extras)
    return by_pool(session, work.on, extras.progress, extras.saver, rows)


def outcome_of(session: Session, attack: Component, extras: Extras, found: Columns) -> StepResult:
    plugin, total, is_own = create("attacks", attack), len(session.images), extras.source is None
    warnings = setting_warnings(plugin, session.threat) + (session.target_for(plugin)[1] if is_own else [])
    warnings += nan_warnings(int(found["nan"].sum()), "attacked")
    family: AttackFamily = getattr(plugin, "family", "other") if is_own else "transfer"
    outcome = Outcome(
        attack=describe(attack),
        family=family if extras.targets is None else "other",
        images=total,
        correct=Outcome.pack(found["correct"].tolist()),
        warnings=(*warnings, *_masking_warnings(found, total) * is_own),
        noise=noise_of(session.clean.chance * found["chance"]),
        success=_success(found, extras.targets),
    )
    kept = ("correct", "predicted", *_COUNTS * extras.counts_passes)
    return StepResult(outcome, {name: found[name] for name in kept})


def setting_warnings(attack: Attack, threat: ThreatModel, name: str = "") -> list[ResultWarning]:
    """Returns an attack's warnings about its own settings. One unfit for `threat` raises InputError."""
    threat.refuse_unless_served(attack, f"The attack {label(name)}".strip())
    if (family := getattr(attack, "family", "other")) not in _FAMILIES:
        raise PluginError(f"An attack's family is one of {', '.join(_FAMILIES)}, not {family!r}.")
    return list(attack.warnings_about(threat)) if hasattr(attack, "warnings_about") else []


def describe(attack: Component) -> str:
    options = ",".join(f"{key}={value}" for key, value in attack.options.items() if value is not None)
    return f"{attack.name}:{options}" if options else attack.name


@dataclass
class _Work:
    trial: Trial
    attacked: ModelUnderTest
    draft: ModelUnderTest | None
    session: Session
    seed: int
    extras: Extras

    def on(self, part: Part, batch_size: int) -> Columns:
        session, extras, x, y = self.session, self.extras, part.x, part.y
        correct, nan, predicted, chance = (column.clone() for column in part.clean)
        targets = None if extras.targets is None else extras.targets[part.rows].to(x.device)
        tried = correct.clone() if targets is None else correct & (targets != y)
        nan, x_adv, found = torch.zeros_like(nan), x.clone(), Findings(x)
        self.attacked.counter = counter = PassCounter(x, y, session.threat) if extras.counts_passes else None
        if tried.any():
            generator = ImageGenerator(self.seed, part.rows.to(x.device)[tried])
            pool = Pool(
                self.attacked,
                x[tried],
                y[tried],
                session.threat,
                generator,
                batch_size,
                part.progress,
                self.draft,
            )
            with extras.stopwatch.lap(len(pool.x)):
                found = (
                    self.trial.run(pool) if targets is None else self.trial.run_toward(pool, targets[tried])
                )
            if (seen := extras.source or session).drops_its_copy(found.x_adv):
                self.attacked.model, self.draft = seen.target_for(self.trial.attack)[0].model, None
                return self.on(part, batch_size)
            x_adv[tried] = found.x_adv
            verdicts = session.tested.verdicts(found.x_adv, pool.y, batch_size, attacked=True)
            correct[tried], nan[tried], predicted[tried], chance[tried] = verdicts
        broken = tried & ~correct
        if extras.receive:
            extras.receive(part.rows, x_adv.cpu(), broken.cpu())
        counts = (counter.forward, counter.backward, counter.passes_to_break(broken)) if counter else ()
        return dict(zip(_COUNTS, counts, strict=False)) | {
            "correct": correct,
            "nan": nan,
            "predicted": predicted,
            "chance": chance,
            "tried": tried,
            "gradient_free_only": torch.tensor([found.gradient_free_only]),
            "gradients_useless": torch.tensor([found.gradients_useless]),
        }


def _success(found: Columns, targets: Tensor | None) -> float | None:
    if targets is None or not found["tried"].any():
        return None
    hits = found["tried"] & (found["predicted"] == targets) & ~found["nan"]
    return int(hits.sum()) / int(found["tried"].sum())


def _masking_warnings(found: Columns, images: int) -> list[ResultWarning]:
    if found["gradients_useless"].any():
        message = (
            "The model's gradients are useless to an attacker, so the gradient-free attack decided. "
            "It is weaker than an attack designed for this model: the true robustness may be much lower."
        )
        return [Code.USELESS_GRADIENTS(message)]
    if (count := int(found["gradient_free_only"].sum())) > max(1, GRADIENT_FREE_GAIN * images):
        message = (
            f"The gradient-free Square attack broke {count} of the {images} images "
            "after the gradient attacks had failed on them. The model's gradients mislead attacks, so "
            "its true robustness may be lower still."
        )
        return [Code.GRADIENT_MASKING(message)]
    return []
