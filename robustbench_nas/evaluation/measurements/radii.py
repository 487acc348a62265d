"""Certificates of a smoothed classifier, and the curve over radii that the same copies give."""

from functools import partial

import torch
from torch import Tensor

from robustbench_nas.bounds.rule import NoBoundsError
from robustbench_nas.core.results import Measured, Outcome
from robustbench_nas.core.smoothing import LOOKS, Certificate
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.evaluation.batching import pooled
from robustbench_nas.evaluation.measurements.protocol import Finding, Job
from robustbench_nas.evaluation.session import Session
from robustbench_nas.evaluation.smoothed import Smoothed

_RADII_IN_SIGMAS = (0, 0.5, 1, 1.5, 2, 2.5, 3, 3.5)
_NOTE = (
    "An image's copies stop once it is decided at eps. Undecided images are those that more copies might "
    "still prove at that radius; to decide them, make it the eps."
)


def certify_smoothed(session: Session, smoothed: Smoothed, job: Job, title: str, scope: str) -> Finding:
    if smoothed.traits.depends_on_batch:
        raise NoBoundsError("an image's logits depend on its batch")
    found, total = ((job.saver and job.saver.restore()) or {"found": []})["found"], len(session.images)
    for rows, x, y in pooled(session.images, session.device):
        for row, image, label in zip(rows.tolist(), x, y, strict=True):
            if row < len(found):
                continue
            with session.seeded(row):
                found.append(list(session.batch.fit(partial(_certified, smoothed, session, image, label))))
            if job.saver and job.saver.due():
                job.saver.save({"found": found})
            job.progress(len(found) / total)
    columns = dict(zip(Certificate._fields, map(torch.tensor, zip(*found, strict=True)), strict=True))
    smoothing, eps = smoothed.smoothing, session.threat.eps

    def line(radius: float, proved: Tensor) -> dict[str, float]:
        undecided = ~proved & (columns["largest_radius"] > radius)
        return {"Proved": int(proved.sum()) / total, "Undecided": int(undecided.sum()) / total}

    radii = [multiple * smoothing.sigma for multiple in _RADII_IN_SIGMAS]
    out_of_reach = Code.HOPELESS_BOUNDS(
        f"With sigma {smoothing.sigma:g}, no radius over {smoothing.reach:.3g} can be proved. Raise sigma."
    )
    measured = Measured(
        title=title,
        scope=scope,
        figures={"": line(eps, columns["proved"])}
        | {f"Radius {radius:g}": line(radius, columns["radius"] > radius) for radius in radii},
        unit="percent",
        notes=(_NOTE,),
        warnings=(out_of_reach,) if eps >= smoothing.reach else (),
        proved=Outcome.pack(columns["proved"].tolist()),
    )
    return Finding(measured, columns)


def _certified(
    smoothed: Smoothed, session: Session, image: Tensor, y: Tensor, batch_size: int
) -> Certificate:
    tallies = smoothed.tallies(image, LOOKS, batch_size)
    found = smoothed.smoothing.certificate(tallies, int(y), session.threat.eps)
    # A radius near 0 can be proved of an image whose clean vote, which has fewer copies, is a tie.
    if found.proved and not smoothed.verdicts(image[None], y[None], batch_size).correct:
        return found._replace(radius=0.0, proved=False)
    return found
