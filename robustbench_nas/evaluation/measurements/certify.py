"""Proving images robust: the lower bound beside the attacks' upper bound."""

from functools import partial

import torch
from torch import Tensor

from robustbench_nas.attacks.gradient import MarginPGD
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.bounds.graph import Graph, trace
from robustbench_nas.bounds.proving import Prover
from robustbench_nas.bounds.rule import Box, NoRuleError
from robustbench_nas.core.caveats import Code
from robustbench_nas.core.results import Measured, Outcome
from robustbench_nas.core.text import counted
from robustbench_nas.evaluation.fast_copy import agree
from robustbench_nas.evaluation.measurements.protocol import Finding, Job, Measurement
from robustbench_nas.evaluation.pools import Columns, Part, by_pool
from robustbench_nas.evaluation.session import Session
from robustbench_nas.evaluation.subject import sample_of

_ATTACK_STEPS, _CHECKED = 5, 8
_TITLE = "Proved robust accuracy"


class Certify(Measurement):
    """Interval bounds, and linear ones for the images that those leave open."""

    passes = 30

    def run(self, session: Session, job: Job) -> Finding:
        scope = f"{session.threat}, {counted(len(session.images), 'test image')}"
        try:
            found = by_pool(session, partial(_in_pool, session, _graph(session)), job.progress, job.saver)
        except NoRuleError as error:
            warning = Code.NO_BOUNDS(f"{error} Nothing is claimed for it.")
            return Finding(Measured(title=_TITLE, scope=scope, figures={"": {}}, warnings=(warning,)), {})
        proved = found["proved"]
        hopeless = Code.HOPELESS_BOUNDS(
            "On the first images the linear bounds were far too wide, so the others got intervals alone. "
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
def _graph(session: Session) -> Graph:
    model, traits = session.subject.model, session.subject.traits
    graph = trace(model, sample_of(session.images, session.device))
    if traits.is_random or traits.depends_on_batch or traits.has_state:
        raise NoRuleError("a model that is random, depends on its batch, or changes as it is called")
    return graph


def _in_pool(session: Session, graph: Graph, part: Part, batch_size: int) -> Columns:
    def survives(images: Tensor, labels: Tensor) -> Tensor:
        generator = ImageGenerator(0, torch.zeros_like(labels))
        with torch.enable_grad():
            x_adv = MarginPGD(steps=_ATTACK_STEPS)(session.subject, images, labels, session.threat, generator)
        return session.subject.judge(x_adv, labels, batch_size).correct

    _check_the_graph(session, graph, part.x[:batch_size])
    prover, proved = Prover(graph, session.threat), part.clean.correct.clone()
    for number, rows in enumerate(
        batches := proved.nonzero()[:, 0].split(batch_size) if proved.any() else ()
    ):
        proved[rows] = prover.proved(part.x[rows], part.y[rows], survives)
        part.progress((number + 1) / len(batches))
    return {"proved": proved, "hopeless": torch.tensor([prover.is_hopeless])}


@torch.no_grad()
def _check_the_graph(session: Session, graph: Graph, x: Tensor) -> None:
    """A graph is one run's. A model may take another path in a batch of another size."""
    expected = session.subject.model(x)[:_CHECKED]
    found = graph.intervals(Box(x[:_CHECKED], 0 * x[:_CHECKED]))[-1].middle
    if not any(agree(form, expected, 1e-3) for form in (found, found.softmax(1), found.log_softmax(1))):
        raise NoRuleError("a model that takes other steps from call to call")
