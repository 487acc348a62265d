"""Choosing the remedies that a model needs, by trying them on a few images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.losses import margin
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.evaluation.probes.gradient_errors import gradient_error
from robustbench_nas.evaluation.see_through.ballot import find_ballot
from robustbench_nas.evaluation.see_through.front import Exit, find_exits
from robustbench_nas.evaluation.see_through.gaps import GapFinder, pass_through_steps
from robustbench_nas.evaluation.see_through.sites import Site
from robustbench_nas.evaluation.see_through.squashing import find_squash
from robustbench_nas.evaluation.see_through.stand_in import Remedies, StandIn, batch_for
from robustbench_nas.evaluation.see_through.tail import find_logits
from robustbench_nas.evaluation.subject import Subject
from robustbench_nas.runtime.seeding import seeded_globals

_TRIAL_STEPS = 3
_AS_GOOD = 0.03
# A model whose gradient shows no plain fault keeps it, unless a remedy gains this much more.
_CLEARLY_BETTER, _CLEARLY_BETTER_IF_RANDOM = 0.25, 1.0
_LATER_BETTER = 0.25  # The gradient across a jump gains a little less in the first steps, and more later.
_AT_EACH_BOUND = 1 / 8
_LEAST_EXPECTED = 8  # With fewer live pixels to expect at a bound, chance can explain that there are none.


@dataclass(frozen=True)
class _Gradient:
    """What one gradient shows."""

    is_dead: bool
    dies_at_bounds: bool = False
    has_steps: bool = False
    squash: str = ""


def standing_in(subject: Subject, remedies: Remedies) -> Subject:
    """Returns the model under test with `remedies` applied to its gradients."""
    if not remedies:
        return subject
    traits = replace(
        subject.traits,
        gives_probabilities=subject.traits.gives_probabilities and not remedies.has_own_logits,
        gradient_error="" if remedies.bridges or remedies.reconnect else subject.traits.gradient_error,
    )
    return Subject(StandIn(subject.model, remedies), traits)


def choose_remedies(subject: Subject, x: Tensor, threat: ThreatModel) -> Remedies:
    """Chooses how to get past masked gradients. Three passes of a few images show if none are masked."""
    own = Remedies(logits=find_logits(subject.model, batch_for(subject.model, x)))
    error = subject.traits.gradient_error
    found = _Gradient(is_dead=True) if error else _gradient(subject, own, x)
    if not own and found.squash:
        own = Remedies(squash=found.squash)
        found = _gradient(subject, own, x)
    gaps = GapFinder()
    exits = find_exits(
        partial(gaps.run, subject.model), batch_for(subject.model, x[:2]), differentiable=not error
    )
    if found.is_dead and not own and (ballot := find_ballot(subject.model, x)):
        own = Remedies(ballot=ballot)
        found = found if error else _gradient(subject, own, x)
    trials, selects = [], gaps.jumps.found and not own.ballot
    for option in _options(own, exits, x.shape[2:], gaps.found or found.is_dead, selects):
        if option != own and gradient_error(StandIn(subject.model, option), x[:2]):
            continue
        shown = found if option == own else _gradient(subject, option, x)
        option = replace(option, steps=shown.has_steps, bounds=shown.dies_at_bounds)
        if option != own and not shown.is_dead:
            trials.append((_gain(subject, option, x, threat), option))
    if not trials:
        return own
    best = max(gain for gain, _ in trials)
    gain, option = next(trial for trial in trials if trial[0] >= best - _AS_GOOD * abs(best))
    if found.is_dead:
        return option
    needed = _CLEARLY_BETTER_IF_RANDOM if subject.is_random else _CLEARLY_BETTER
    needed = -_AS_GOOD if found.dies_at_bounds else -_LATER_BETTER if option.selections else needed
    own_gain = _gain(subject, own, x, threat)
    return option if gain > own_gain + needed * abs(own_gain) or gain == own_gain == 0 > needed else own


def _options(
    own: Remedies, exits: dict[Site, Exit], size: torch.Size, try_reconnecting: bool, selects: bool
) -> Iterator[Remedies]:
    """Lists the remedies to try. Of those that prove equally good, the first is taken."""
    faulty = {site: end.bridge for site, end in exits.items() if not end.is_linear}
    # A tensor of another size may have been cropped or padded, where a bridge takes it for resized.
    same_size = {site: bridge for site, bridge in faulty.items() if bridge.size == size}
    for bridges in [same_size] * bool(same_size) + [faulty] * (len(faulty) > len(same_size)) + [{}]:
        yield replace(own, bridges=bridges)
        if try_reconnecting:
            yield replace(own, bridges=bridges, reconnect=True)
        if selects:
            yield replace(own, bridges=bridges, reconnect=try_reconnecting, selections=True)


def _gradient(subject: Subject, remedies: Remedies, x: Tensor) -> _Gradient:
    """Examines the gradient, with steps passing it on, at two faded images with some pixels at 0 and 1."""
    x = batch_for(subject.model, 0.2 + 0.6 * x[:2])
    draws = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
    black, white = draws < _AT_EACH_BOUND, draws > 1 - _AT_EACH_BOUND
    point = x.masked_fill(black, 0).masked_fill(white, 1).requires_grad_()
    stand_in = StandIn(subject.model, remedies)
    output = stand_in(point) if remedies.ballot else stand_in.whole_batch(point)
    if not output.requires_grad:
        return _Gradient(is_dead=True)
    has_steps, squash = pass_through_steps(output), find_squash(output)
    (gradient,) = torch.autograd.grad(margin(output, output.argmax(1)).sum(), point, materialize_grads=True)
    alive = (gradient != 0) & gradient.isfinite()
    fraction = float(alive[~black & ~white].float().mean())
    dies = any(
        fraction * int(bound.sum()) >= _LEAST_EXPECTED and not alive[bound].any() for bound in (black, white)
    )
    return _Gradient(not fraction > 0, dies, has_steps, squash)


def _gain(subject: Subject, remedies: Remedies, x: Tensor, threat: ThreatModel) -> float:
    """Returns by how much a short attack with `remedies` moves the images toward another class."""
    stand_in = standing_in(subject, remedies)
    with seeded_globals(0, x.device), torch.no_grad():
        clean = stand_in(x)
        y = clean.argmax(1)
        step = threat.default_step(_TRIAL_STEPS)
        x_adv = ascend(lambda point: margin(stand_in(point), y), x, x, threat, steps=_TRIAL_STEPS, step=step)
        return float((margin(stand_in(x_adv), y) - margin(clean, y)).nan_to_num(0, 0, 0).mean())
