"""Narrowing the intervals of an activation's input by linear bounds, and foreseeing what that would give."""

from dataclasses import replace

import torch
from torch import Tensor

from robustbench_nas.bounds.nonlinear_rules import Nonlinear
from robustbench_nas.bounds.patches import Patches
from robustbench_nas.bounds.propagation import Bounds, outward
from robustbench_nas.bounds.rule import Box

_MOST_NARROWED = 2048
"""In a layer that sees much of the image, only so many of an image's loosest intervals are narrowed."""
_SAMPLED = 8
_VAST = 1e5
"""Intervals that are so many times wider than their values are past narrowing."""


def narrowed(bounds: Bounds, rule: Nonlinear, clean: Tensor) -> Box:
    """A box that holds, as `Bounds.of` asks for it."""
    box = bounds.boxes[node := rule.inputs[0].node]
    low, high = box.low.contiguous(), box.high.contiguous()
    if not (patches := Patches.of(bounds.graph, node, bounds.x.shape[1:])):
        return outward(*_tightened(bounds, rule, low, high, clean, bounds.widest()))
    # Each place becomes a small image of its own.
    counts, window = (rule.looseness(box) > 0).sum(1), patches.windows[0]
    places = counts.nonzero()[counts[counts > 0].argsort()]
    width = max(bounds.boxes[place].middle.shape[1] * seen.side**2 for place, seen in patches.windows.items())
    for part in places.split(max(1, bounds.most_values // width)) if len(places) else ():
        at = part[:, 0], slice(None), part[:, 1], part[:, 2]
        small = replace(
            bounds,
            graph=patches.graph,
            x=window.cut(bounds.x, part),
            boxes=[Box(*(window.cut(values, part) for values in bounds.boxes[0][:2]))],
            lines=patches.lines(bounds.lines[:node], part),
        )
        lows, highs, cleans = (values[at][..., None, None] for values in (low, high, clean))
        low[at], high[at] = (end.flatten(1) for end in _tightened(small, rule, lows, highs, cleans, width))
    return outward(low, high)


def foreseen(bounds: Bounds, rule: Nonlinear, clean: Tensor) -> Box:
    """About what `narrowed` would give, judged from a few of the intervals. It is no bound."""
    box = bounds.boxes[node := rule.inputs[0].node]
    if box.radius.mean() > _VAST * clean.abs().mean():
        return box
    looseness, is_local = rule.looseness(box).flatten(1), Patches.of(bounds.graph, node, bounds.x.shape[1:])
    most = looseness.shape[1] if is_local else min(looseness.shape[1], _MOST_NARROWED)
    ranked = looseness.topk(most)
    counts = (ranked.values > 0).sum(1, keepdim=True)
    steps = torch.arange(_SAMPLED, device=clean.device)
    sample = ranked.indices.gather(1, counts * (2 * steps + 1) // (2 * _SAMPLED))
    rows = looseness.new_zeros(*sample.shape, looseness.shape[1]).scatter_(2, sample[..., None], 1.0)
    rows = rows.unflatten(2, clean.shape[1:])
    widths = bounds.highest(node, rows) + bounds.highest(node, -rows)
    before = 2 * box.radius.flatten(1).gather(1, sample)
    kept = widths.minimum(before).sum(1, keepdim=True) / before.sum(1, keepdim=True).clamp_min(1e-30)
    factor = torch.ones_like(looseness).scatter_(1, ranked.indices, kept.expand(-1, most)).view(clean.shape)
    return Box(clean.lerp(box.middle, factor), box.radius * factor)


def _tightened(
    bounds: Bounds, rule: Nonlinear, low: Tensor, high: Tensor, clean: Tensor, width: int
) -> tuple[Tensor, Tensor]:
    """The ends of the rule's inputs. No row on the way back has over `width` values."""
    shape, ends = low.shape, torch.stack([high, -low], 1).flatten(1)
    size, most_rows = ends.shape[1] // 2, max(1, bounds.most_values // width)
    # The end that faces zero comes first. If it does not reach zero, a ReLU has no need of the other.
    for is_lower in (clean.flatten(1) > 0, clean.flatten(1) <= 0):
        looseness = rule.looseness(Box.between(-ends[:, size:], ends[:, :size]))
        counts = (looseness > 0).sum(1).clamp_max(_MOST_NARROWED).tolist()
        together = max(1, most_rows // max(1, *counts))
        for images in (slice(first, first + together) for first in range(0, len(counts), together)):
            part, loosest = bounds.at(images), looseness[images].topk(max(counts[images])).indices
            for places in loosest.split(most_rows, 1) if loosest.numel() else ():
                sides = is_lower[images].gather(1, places)
                rows = ends.new_zeros(*places.shape, size).scatter_(
                    2, places[..., None], 1 - 2 * sides[..., None].to(ends)
                )
                found = part.highest(rule.inputs[0].node, rows.unflatten(2, shape[1:]))
                ends[images].scatter_reduce_(1, places + size * sides, found, "amin")
    return -ends[:, size:].view(shape), ends[:, :size].view(shape)
