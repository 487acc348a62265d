"""Warnings that a model and its images do not belong together as they are, with the likely cause."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from math import sqrt

import torch
from torch import Tensor

from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.evaluation.bpda.front import find_exits
from robustbench_nas.evaluation.bpda.stand_in import batch_for
from robustbench_nas.evaluation.session import Session
from robustbench_nas.models.normalize import Normalized

_FEWEST_IMAGES = 10
_DOUBTFUL_ACCURACY = 0.8
_SCREENED, _COMPARED = 8, 128
_CLEAR_GAIN = 0.15
_DEVIATIONS = 2.5
_ABOVE_CHANCE = (0.1, 0.25)  # The bounds of "near", as fractions of the way from chance to 100%.
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_SAME = 0.05
_LISTED = 20


@dataclass(frozen=True)
class _Suspect:
    change: Callable[[Tensor], Tensor]
    condition: str
    hint: str


def mismatch_warnings(session: Session) -> list[ResultWarning]:
    labels, clean = session.images.labels, session.clean
    accuracy = float(clean.correct.float().mean())
    if doubled := _normalised_twice(session):
        return [doubled]
    if accuracy >= _DOUBTFUL_ACCURACY or len(labels) < _FEWEST_IMAGES:
        return []
    near_chance = _is_near_chance(clean.predicted, labels, accuracy)
    cause = _label_cause(clean.predicted, labels, accuracy) or _input_cause(session, near_chance)
    if near_chance:
        unknown = (
            "Check that the weights are trained, that model and dataset belong together, that the labels are "
            "in the model's order, and that the images get the normalisation (mean and std) of its training."
        )
        if session.threat.smoothing:
            unknown = f"A smoothed model must know its noise, as after the defense gaussian. {unknown}"
        message = f"Clean accuracy is {accuracy:.1%}, about what guessing gives. {cause or unknown}"
        return [Code.NEAR_CHANCE(message)]
    message = f"Clean accuracy is only {accuracy:.1%}. {cause}"
    return [Code.MISMATCHED_INPUT(message)] if cause else []


def _is_near_chance(predicted: Tensor, labels: Tensor, accuracy: float) -> bool:
    """Compares the accuracy with chance, which is what the same answers would score in a random order."""
    classes = int(max(predicted.max(), labels.max())) + 1
    chance = (
        float(predicted.bincount(minlength=classes) @ labels.bincount(minlength=classes)) / len(labels) ** 2
    )
    noise = _DEVIATIONS * sqrt(chance * (1 - chance) / len(labels))
    least, most = (fraction * (1 - chance) for fraction in _ABOVE_CHANCE)
    return accuracy < chance + min(max(noise, least), most)


def _label_cause(predicted: Tensor, labels: Tensor, accuracy: float) -> str:
    reordered = _correct_if_reordered(predicted, labels)
    for shift, hint in ((1, "Add 1 to the labels"), (-1, "Subtract 1 from the labels")):
        shifted = predicted == labels + shift
        if _is_clear_gain(shifted, accuracy) and shifted.sum() >= reordered.sum() - 0.02 * len(labels):
            return (
                f"It would be {shifted.float().mean():.0%} with labels that are off by one, as when one side "
                f"has a background class. {hint}."
            )
    if not (_is_clear_gain(reordered, accuracy) and reordered.float().mean() > 0.5):
        return ""
    answers = _usual_answers(predicted, labels)
    moved = [f"{label} to {answer}" for label, answer in answers.items() if label != answer]
    listed = ", ".join(moved[:_LISTED]) + ", and so on" * (len(moved) > _LISTED)
    return (
        f"It would be about {reordered.float().mean():.0%} with the classes in another order. Number the "
        f"labels as the model does: change {listed}."
    )


def _correct_if_reordered(predicted: Tensor, labels: Tensor) -> Tensor:
    """Relabels each half of the images by the other half's answers, so that none vouches for itself."""
    by_label = labels.argsort(stable=True)
    halves = by_label[::2], by_label[1::2]
    hits = []
    for source, target in (halves, halves[::-1]):
        answers = _usual_answers(predicted[source], labels[source])
        pairs = zip(labels[target].tolist(), predicted[target].tolist(), strict=True)
        hits += [answers.get(label) == answer for label, answer in pairs]
    return torch.tensor(hits)


def _usual_answers(predicted: Tensor, labels: Tensor) -> dict[int, int]:
    """Returns the model's commonest answer for each label. No two labels get the same one."""
    pairs, counts = torch.stack([labels, predicted], 1).unique(dim=0, return_counts=True)
    answers: dict[int, int] = {}
    taken = set()
    for label, answer in pairs[counts.argsort(descending=True, stable=True)].tolist():
        if label not in answers and answer not in taken:
            answers[label] = answer
            taken.add(answer)
    return dict(sorted(answers.items()))


def _is_clear_gain(correct: Tensor, accuracy: float) -> bool:
    noise = _DEVIATIONS * sqrt(0.5 / len(correct))
    return float(correct.float().mean()) - accuracy > max(_CLEAR_GAIN, min(noise, 0.5))


def _input_cause(session: Session, near_chance: bool) -> str:
    """Unless accuracy is near chance, a suspect must first correct half of a few misclassified images."""
    correct = session.clean.correct
    wrong, rows = (~correct).nonzero()[:_SCREENED, 0], torch.arange(min(len(correct), _COMPARED))
    suspects = list(_suspects(session, session.images.batch(rows, session.device)))
    if not near_chance:
        suspects = [s for s in suspects if _correct_with(session, s.change, wrong).float().mean() >= 0.5]
    results = [(_correct_with(session, suspect.change, rows), suspect) for suspect in suspects]
    if results:
        corrected, suspect = max(results, key=lambda result: int(result[0].sum()))
        if _is_clear_gain(corrected, float(correct[rows].float().mean())):
            accuracy = corrected.float().mean()
            return f"It is {accuracy:.0%} on {len(rows)} images {suspect.condition}. {suspect.hint}"
    return ""


def _correct_with(session: Session, change: Callable[[Tensor], Tensor], rows: Tensor) -> Tensor:
    x, y = change(session.images.batch(rows, session.device)), session.images.labels[rows].to(session.device)
    try:
        return session.batch.fit(lambda size: session.tested.verdicts(x, y, size)).correct.cpu()
    except (AssertionError, ValueError):  # The model checks the range of its pixels.
        return torch.zeros(len(rows), dtype=torch.bool)


def _suspects(session: Session, x: Tensor) -> Iterator[_Suspect]:
    def normalising(mean: tuple[float, ...], std: tuple[float, ...]) -> _Suspect:
        means, stds = (x.new_tensor(values).view(-1, 1, 1) for values in (mean, std))
        flags = f"--mean {','.join(map(str, mean))} --std {','.join(map(str, std))}"
        return _Suspect(
            lambda images: _unnormalised(session, (images - means) / stds),
            f"normalised with mean={list(mean)}, std={list(std)}",
            f"Give the normalisation that the model was trained with, which may be {flags}.",
        )

    if isinstance(session.model, Normalized):
        yield _without_normalisation(session)
    own = (tuple(round(value, 4) for value in part.tolist()) for part in torch.std_mean(x, (0, 2, 3))[::-1])
    own_mean, own_std = own
    yield normalising(own_mean, tuple(max(value, 0.0001) for value in own_std))
    yield normalising((0.5,), (0.5,))
    yield normalising((0.0,), (0.0039216,))
    if x.shape[1] == 3:
        yield normalising(*_IMAGENET)
        yield _Suspect(lambda images: images.flip(1), "in BGR order", "Reverse the channels: images.flip(1).")
    else:
        yield _Suspect(lambda images: 1 - images, "with black and white swapped", "Give 1 - images.")


def _without_normalisation(session: Session) -> _Suspect:
    return _Suspect(
        lambda images: _unnormalised(session, images),
        "without the normalisation that was given",
        "Leave mean and std out.",
    )


def _unnormalised(session: Session, x: Tensor) -> Tensor:
    """Returns the images that reach the network as `x`, after the normalisation that the user has given."""
    model = session.model
    return x * model.std + model.mean if isinstance(model, Normalized) else x


def _normalised_twice(session: Session) -> ResultWarning | None:
    """Says whether the network shifts and scales its input further, and is no worse with that alone."""
    model = session.model
    if not isinstance(model, Normalized):
        return None
    rows = torch.arange(min(len(session.images), _COMPARED))
    x = batch_for(session.tested.model, session.images.batch(rows[:2], session.device))
    given = torch.eye(x.shape[1], device=x.device) / model.std.view(-1, 1)
    bridges = [end.bridge for end in find_exits(session.tested.model, x, differentiable=False).values()]
    square = [
        bridge for bridge in bridges if bridge.weights.shape == given.shape and bridge.size == x.shape[2:]
    ]
    if not square or (square[-1].weights.norm() / given.norm() - 1).abs() < _SAME:
        return None
    suspect = _without_normalisation(session)
    without, with_it = _correct_with(session, suspect.change, rows), session.clean.correct[rows]
    if without.sum() < with_it.sum():
        return None
    message = (
        f"The model normalises its input itself, after the mean and std that were given. Clean accuracy on "
        f"{len(rows)} images is {with_it.float().mean():.0%} with them and {without.float().mean():.0%} "
        f"without. {suspect.hint}"
    )
    return Code.NORMALISED_TWICE(message)
