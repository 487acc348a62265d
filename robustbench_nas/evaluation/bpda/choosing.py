"""Choosing the surrogates that a model needs, by trying them on a few images."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from robustbench_nas.attacks.ascent import ascend
from robustbench_nas.attacks.losses import margin
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.evaluation.bpda.ballot import find_ballot
from robustbench_nas.evaluation.bpda.front import Exit, find_exits
from robustbench_nas.evaluation.bpda.gaps import GapFinder, pass_through_steps
from robustbench_nas.evaluation.bpda.sites import Site
from robustbench_nas.evaluation.bpda.squashing import find_squash
from robustbench_nas.evaluation.bpda.stand_in import StandIn, Surrogates, batch_for
from robustbench_nas.evaluation.bpda.tail import find_logits
from robustbench_nas.evaluation.model_under_test import ModelUnderTest
from robustbench_nas.evaluation.probes.gradient_errors import gradient_error
from robustbench_nas.runtime.seeding import seeded_globals

_TRIAL_STEPS = 3
_AS_GOOD = 0.03
# A model whose gradient shows no plain fault keeps it, unless a surrogate gains this much more.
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


def standing_in(tested: ModelUnderTest, surrogates: Surrogates) -> ModelUnderTest:
    """Returns the model under test with `surrogates` applied to its gradients."""
    if not surrogates:
        return tested
    traits = replace(
        tested.traits,
        gives_probabilities=tested.traits.gives_probabilities and not surrogates.has_own_logits,
        gradient_error="" if surrogates.bridges or surrogates.reconnect else tested.traits.gradient_error,
    )
    return ModelUnderTest(StandIn(tested.model, surrogates), traits)


def choose_surrogates(tested: ModelUnderTest, x: Tensor, threat: ThreatModel) -> Surrogates:
    """Chooses how to get past masked gradients. Three passes of a few images show if none are masked."""
    own = Surrogates(logits=find_logits(tested.model, batch_for(tested.model, x[: max(2, len(x) // 2)])))
    error = tested.traits.gradient_error
    found = _Gradient(is_dead=True) if error else _gradient(tested, own, x)
    if not own and found.squash:
        own = Surrogates(squash=found.squash)
        found = _gradient(tested, own, x)
    gaps = GapFinder()
    exits = find_exits(
        partial(gaps.run, tested.model), batch_for(tested.model, x[:2]), differentiable=not error
    )
    if found.is_dead and not own and (ballot := find_ballot(tested.model, x)):
        own = Surrogates(ballot=ballot)
        found = found if error else _gradient(tested, own, x)
    trials, selects = [], gaps.jumps.found and not own.ballot
    for option in _options(own, exits, x.shape[2:], gaps.found or found.is_dead, selects):
        if option != own and gradient_error(StandIn(tested.model, option), x[:2]):
            continue
        shown = found if option == own else _gradient(tested, option, x)
        option = replace(option, steps=shown.has_steps, bounds=shown.dies_at_bounds)
        if option != own and not shown.is_dead:
            trials.append((_gain(tested, option, x, threat.for_probes), option))
    if not trials:
        return own
    best = max(gain for gain, _ in trials)
    gain, option = next(trial for trial in trials if trial[0] >= best - _AS_GOOD * abs(best))
    if found.is_dead:
        return option
    needed = _CLEARLY_BETTER_IF_RANDOM if tested.is_random else _CLEARLY_BETTER
    needed = -_AS_GOOD if found.dies_at_bounds else -_LATER_BETTER if option.selections else needed
    own_gain = _gain(tested, own, x, threat.for_probes)
    return option if gain > own_gain + needed * abs(own_gain) or gain == own_gain == 0 > needed else own


def _options(
    own: Surrogates, exits: dict[Site, Exit], size: torch.Size, try_reconnecting: bool, selects: bool
) -> Iterator[Surrogates]:
    """Lists the surrogates to try. Of those that prove equally good, the first is taken."""
    faulty = {site: end.bridge for site, end in exits.items() if not end.is_linear}
    # A tensor of another size may have been cropped or padded, where a bridge takes it for resized.
    same_size = {site: bridge for site, bridge in faulty.items() if bridge.size == size}
    for bridges in [same_size] * bool(same_size) + [faulty] * (len(faulty) > len(same_size)) + [{}]:
        yield replace(own, bridges=bridges)
        if try_reconnecting:
            yield replace(own, bridges=bridges, reconnect=True)
        if selects:
            yield replace(own, bridges=bridges, reconnect=try_reconnecting, selections=True)


def _gradient(tested: ModelUnderTest, surrogates: Surrogates, x: Tensor) -> _Gradient:
    """Examines the gradient, with steps passing it on, at two faded images with some pixels at 0 and 1."""
    x = batch_for(tested.model, 0.2 + 0.6 * x[:2])
    draws = torch.rand(x.shape, generator=torch.Generator().manual_seed(0)).to(x.device)
    black, white = draws < _AT_EACH_BOUND, draws > 1 - _AT_EACH_BOUND
    point = x.masked_fill(black, 0).masked_fill(white, 1).requires_grad_()
    stand_in = StandIn(tested.model, surrogates)
    output = stand_in(point) if surrogates.ballot else stand_in.whole_batch(point)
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


def _gain(tested: ModelUnderTest, surrogates: Surrogates, x: Tensor, threat: ThreatModel) -> float:
    """Returns by how much a short attack with `surrogates` moves the images toward another class."""
    stand_in = standing_in(tested, surrogates)
    with seeded_globals(0, x.device), torch.no_grad():
        clean = stand_in(x)
        y = clean.argmax(1)
        step = threat.default_step(_TRIAL_STEPS)
        x_adv = ascend(lambda point: margin(stand_in(point), y), x, x, threat, steps=_TRIAL_STEPS, step=step)
        return float((margin(stand_in(x_adv), y) - margin(clean, y)).nan_to_num(0, 0, 0).mean())
