"""Finding the class scores in whatever a model returns."""

from collections.abc import Mapping
from dataclasses import fields, is_dataclass

import torch
from torch import Tensor
from torch.nn import functional as F

from robustbench_nas.core.errors import InputError


class UnreadableOutput(Exception):
    """Its message says what the model returned."""


def score_tables(output: object, count: int, classes: int) -> list[tuple[str, Tensor]]:
    """The parts of `output` that can be the scores of `count` images, each with its place, best first.

    Each has one row for each image. A part called `logits` is taken at its word. Otherwise the narrowest
    that has a column for each class is best, since features tend to be wider. Among equals it is the first.
    """
    parts = parts_of(output, "output")
    named = [(place, part) for place, part in parts if place.endswith((".logits", "['logits']"))]
    tables = [
        (place, table) for place, part in named or parts if (table := as_table(part, count)) is not None
    ]
    scores = [(place, table) for place, table in tables if table.is_floating_point() or table.shape[1] > 1]
    if wide := [(place, table) for place, table in scores if table.shape[1] >= max(2, classes)]:
        return sorted(wide, key=lambda item: item[1].shape[1])
    if scores:
        return [max(scores, key=lambda item: item[1].shape[1])]
    if tables:
        place, decisions = tables[0]
        return [(place, _one_hot(decisions[:, 0].long(), classes))]
    found = ", ".join(f"shape {tuple(part.shape)}" for _, part in parts) or f"a {type(output).__name__}"
    raise UnreadableOutput(f"for {count} images it returns {found}, not a row of logits for each")


def refuse_rival_scores(tables: list[tuple[str, Tensor]]) -> None:
    """Stop if another of the `score_tables` is as wide as the best, and not the same scores squashed."""
    (place, best), *others = ((place, table.detach().float()) for place, table in tables)

    def is_squashed(one: Tensor, other: Tensor) -> bool:
        forms = one, one.softmax(1), one.log_softmax(1), one.sigmoid()
        return any(torch.allclose(form, other, 1e-2, 1e-4, equal_nan=True) for form in forms)

    for rival, table in others:
        if table.shape == best.shape and not (is_squashed(best, table) or is_squashed(table, best)):
            raise InputError(
                f"The model's logits may be {place} or {rival}. Say which: return that one alone, or in a "
                "dict under the key 'logits'."
            )


def outputs_differ(first: Tensor, second: Tensor, fraction: float) -> bool:
    """Compares by `fraction` of the two leading outputs, so that classes masked with -1e9 hide nothing."""
    leading = first.nan_to_num(-torch.inf, -torch.inf, -torch.inf).topk(min(2, first.shape[1])).values
    scale = leading.nan_to_num(neginf=0).abs().max()
    return bool(((first - second).abs() > fraction * first.abs().clamp_min(scale)).any())


def as_table(part: Tensor, count: int) -> Tensor | None:
    """`part` as (images, scores), if it is that but for dimensions of size 1 that were kept or squeezed."""
    if part.dim() == 2 and len(part) == count:
        return part
    sizes = [size for size in part.shape if size != 1]
    if count > 1 and (not sizes or sizes.pop(0) != count):
        return None
    return part.reshape(count, -1) if len(sizes) <= 1 else None


def two_classes(score: Tensor, is_probability: bool) -> Tensor:
    """A column of scores for class 1, beside the one that it implies for class 0."""
    return torch.cat([1 - score if is_probability else torch.zeros_like(score), score], 1)


def parts_of(output: object, place: str) -> list[tuple[str, Tensor]]:
    if isinstance(output, Tensor):
        return [(place, output)]
    if hasattr(output, "logits"):
        inner = {".logits": output.logits}
    elif isinstance(output, Mapping):
        inner = {f"[{key!r}]": value for key, value in output.items()}
    elif isinstance(output, tuple | list):
        inner = {f"[{index}]": value for index, value in enumerate(output)}
    elif is_dataclass(output):
        inner = {f".{field.name}": getattr(output, field.name) for field in fields(output)}
    else:
        inner = {}
    return [part for step, value in inner.items() for part in parts_of(value, place + step)]


def _one_hot(decisions: Tensor, classes: int) -> Tensor:
    """The last column stands for every answer that is not one of the classes, such as -1."""
    known = (decisions >= 0) & (decisions < classes)
    return F.one_hot(torch.where(known, decisions, classes), classes + 1)
