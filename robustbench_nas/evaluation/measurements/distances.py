"""Each image's smallest adversarial perturbation, checked on the model."""

from functools import partial

import torch

from robustbench_nas.attacks.nearest.search import PASSES, nearest_points
from robustbench_nas.attacks.protocol import Pool
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core import figures
from robustbench_nas.core.threat import NORMS, ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.evaluation.batching import image_shape
from robustbench_nas.evaluation.measurements.protocol import Finding, Job, Measurement
from robustbench_nas.evaluation.model_under_test import ModelUnderTest
from robustbench_nas.evaluation.pools import Columns, Part, by_pool
from robustbench_nas.evaluation.probes.inspection import inspect_in
from robustbench_nas.evaluation.session import Session

# A point on the very boundary may fall back by rounding, or by a random model's luck.
_STRETCHES = (1.0002, 1.002, 1.02, 1.1, 1.25, 1.5, 2.0)


class Distances(Measurement):
    """Each image's smallest perturbation, for a curve of accuracy over eps."""

    threats = NORMS
    passes = PASSES

    def keyed(self, threat: ThreatModel) -> ThreatModel:
        return threat.with_eps(0)

    def run(self, session: Session, job: Job) -> Finding:
        threat = session.threat
        usual = threat.size(torch.full((1, *image_shape(session.images)), threat.ball.usual_change))
        session = session.under(threat.with_eps(float(usual)))
        target, warnings = session.target_for(self)
        found = by_pool(session, partial(_in_pool, session, target), job.progress, job.saver)["distance"]
        warnings += inspect_in(session).warnings
        if unbroken := int(found.isinf().sum()):
            message = f"No perturbation of any size was found for {unbroken} of the {len(found)} images."
            warnings.append(Code.NO_DISTANCE(message))
        measured = figures.of_distances(found.numpy(), threat.qualified(threat.norm), warnings)
        return Finding(measured, {"distance": found})


def _in_pool(session: Session, target: ModelUnderTest, part: Part, batch_size: int) -> Columns:
    rows = part.clean.correct.cpu().nonzero()[:, 0]
    found = torch.zeros(len(part.rows)).index_fill(0, rows, torch.inf)
    if not len(rows):
        return {"distance": found}
    x, y = (values[rows.to(session.device)] for values in (part.x, part.y))
    generator = ImageGenerator(derive_seed(session.seed, "distances"), part.rows[rows].to(x.device))
    points, waiting = nearest_points(Pool(target, x, y, session.threat, generator, batch_size, part.progress))
    sizes, rounding = x.new_full((len(x),), torch.inf), session.threat.ball.slack(0) / 10
    for stretch in _STRETCHES:
        if not waiting.any():
            break
        tried = (x + stretch * (points - x)).clamp(0, 1)[waiting]
        correct = session.tested.verdicts(tried, y[waiting], batch_size, attacked=True).correct
        sizes[waiting] = (session.threat.size(tried - x[waiting]) + rounding).masked_fill(correct, torch.inf)
        waiting = waiting & sizes.isinf()
    return {"distance": found.index_copy(0, rows, sizes.cpu())}
