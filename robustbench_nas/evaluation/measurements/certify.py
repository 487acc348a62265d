"""Proving images robust: the lower bound beside the attacks' upper bound."""

from functools import partial

import torch
from torch import Tensor

from robustbench_nas.attacks.gradient import MarginPGD
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.bounds.graph import Graph
from robustbench_nas.bounds.proving import Prover
from robustbench_nas.bounds.rule import NoBoundsError, failing_as_no_bounds
from robustbench_nas.bounds.tracing import TRACED_IMAGES, trace
from robustbench_nas.core.errors import BrokenProofError
from robustbench_nas.core.results import Measured, Outcome
from robustbench_nas.core.text import counted
from robustbench_nas.core.threat import NORMS
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.evaluation.measurements.protocol import Finding, Job, Measurement
from robustbench_nas.evaluation.measurements.radii import certify_smoothed
from robustbench_nas.evaluation.model_under_test import sample_of
from robustbench_nas.evaluation.pools import Columns, Part, by_pool
from robustbench_nas.evaluation.session import Session
from robustbench_nas.evaluation.smoothed import Smoothed
from robustbench_nas.models.classifier import Classifier
from robustbench_nas.models.outputs import outputs_differ
from robustbench_nas.models.repeatable import changed_by_a_call

_ATTACK_STEPS = 5
_ROUNDING = 2e-4  # The graph and the model sum in other orders.
_TITLE = "Proved robust accuracy"


class Certify(Measurement):
    """Interval bounds, and linear ones for the images that those leave open. Smoothed models get votes."""

    threats = NORMS
    passes = 30
    version = "2"

    def run(self, session: Session, job: Job) -> Finding:
        scope = f"{session.threat}, {counted(len(session.images), 'test image')}"
        model = session.tested.model
        assert isinstance(model, Classifier)
        try:
            if isinstance(session.tested, Smoothed):
                return certify_smoothed(session, session.tested, job, _TITLE, scope)
            graph = _graph(session, model)
            with model.as_given():
                found = by_pool(session, partial(_in_pool, session, graph), job.progress, job.saver)
        except NoBoundsError as error:
            warning = Code.NO_BOUNDS(f"{error} Nothing is claimed for it.")
            return Finding(Measured(title=_TITLE, scope=scope, figures={"": {}}, warnings=(warning,)), {})
        proved = found["proved"]
        hopeless = Code.HOPELESS_BOUNDS(
            "Linear bounds would have been far too wide on the first images, so all got intervals alone. "
            "That says nothing against the model. To prove more, train it with the defense ibp."
        )
        measured = Measured(
            title=_TITLE,
            scope=scope,
            figures={"": {"Proved": float(proved.double().mean())}},
            unit="percent",
            notes=("The true robust accuracy is at least this.",),
            warnings=(hopeless,) if found["hopeless"].any() else (),
            proved=Outcome.pack(proved.tolist()),
        )
        return Finding(measured, {"proved": proved})


@torch.no_grad()
@failing_as_no_bounds()
def _graph(session: Session, model: Classifier) -> Graph:
    if model.converted:
        raise NoBoundsError(f"{model.converted}, and proofs are for float32. Give `model.float()`")
    images = model.fixed_batch or min(TRACED_IMAGES, session.batch.size)
    x, traits = sample_of(session.images, session.device), session.tested.traits
    with model.as_given():
        if changed := changed_by_a_call(model, x[:images]):
            raise NoBoundsError(f"it is random or has a state, since each call changes {changed}")
    with model.as_given():
        graph = trace(model, x, images)
    for reason, holds in (
        ("it is random", traits.is_random),
        ("an image's logits depend on its batch", traits.depends_on_batch),
        ("it changes as it is called", traits.remembers),
    ):
        if holds:
            raise NoBoundsError(reason)
    return graph


def _in_pool(session: Session, graph: Graph, part: Part, batch_size: int) -> Columns:
    prover, proved = Prover(graph, session.threat), part.clean.correct.clone()
    _check_the_graph(session, graph, part.x[:batch_size])
    batches = proved.nonzero()[:, 0].split(batch_size) if proved.any() else ()
    for number, rows in enumerate(batches):
        x, y = part.x[rows], part.y[rows]
        survives = _survives(session, graph, x, y, ImageGenerator(0, part.rows.to(x.device)[rows]))
        found = prover.by_intervals(x, y)
        if (found & ~survives).any():
            raise BrokenProofError("An attack broke an image that was proved robust, so no proof counts.")
        if len(waiting := (survives & ~found).nonzero()[:, 0]):
            found[waiting] = prover.by_linear_bounds(x[waiting], y[waiting])
        proved[rows] = found
        part.progress((number + 1) / len(batches))
    return {"proved": proved, "hopeless": torch.tensor([prover.is_hopeless])}


def _survives(session: Session, graph: Graph, x: Tensor, y: Tensor, generator: ImageGenerator) -> Tensor:
    """Returns whether the model itself is right at a corner of each ball, and after a short attack."""
    tested, threat = session.tested, session.threat
    corner = threat.project(x + threat.eps * threat.steepest(generator.normal(*x.shape[1:])), x)
    with torch.enable_grad():
        attacked = MarginPGD(steps=_ATTACK_STEPS)(tested, x, y, threat, generator)
    answers = torch.stack([_check_the_graph(session, graph, point) for point in (corner, attacked)])
    return ((answers.argmax(2) == y) & ~answers.isnan().any(2)).all(0)


@torch.no_grad()
def _check_the_graph(session: Session, graph: Graph, x: Tensor) -> Tensor:
    """Returns the model's output, which must be the graph's. A graph shows only the recorded runs."""
    expected, found = session.tested.model(x), graph.values(x)[-1]
    forms = found, found.softmax(1), found.log_softmax(1)
    if all(outputs_differ(expected, form, _ROUNDING) for form in forms):
        raise NoBoundsError("it takes other steps for some images, or batches, than those that were recorded")
    return expected
