"""An evaluation without a run folder. It hashes and stores nothing, and examines its model once.

Its steps are those that a run folder has as stages: the clean pass, each attack and each measurement. No step
depends on another, so the results are the same in both.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.request import Request
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading.described import describe
from robustbench_nas.evaluation.attacker_files import outside_a_grid
from robustbench_nas.evaluation.evaluator import Extras, Receiver, StepResult, attack_in, setting_warnings
from robustbench_nas.evaluation.measurements.protocol import Finding, Job, by_table_name, open_measurement
from robustbench_nas.evaluation.probes.inspection import inspect_in
from robustbench_nas.evaluation.result import AttackRun, Evaluation, summarise
from robustbench_nas.evaluation.session import Conditions, Session, opened
from robustbench_nas.evaluation.targets import TARGETED, choose_targets
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.objects import label


class InMemory:
    """Checks every attack before any runs. `model_file` may hold the attacker of `learned`."""

    def __init__(self, request: Request, model_file: Path | None = None) -> None:
        self._request = request
        self._attacks = {
            label(name): outside_a_grid(resolve("attacks", name), model_file) for name in request.attacks
        }
        for attack, threat in product(self._attacks.values(), request.threats):
            setting_warnings(create("attacks", attack), threat, attack.name)
        self._measurements = by_table_name(resolve("measurements", text) for text in request.measurements)
        for (name, measurement), threat in product(self._measurements.items(), request.threats):
            threat.refuse_unless_served(create("measurements", measurement), f"The measurement {name}")

    def run(
        self,
        model: nn.Module,
        images: Images,
        conditions: Conditions,
        progress: Callable[[str, float], None] = lambda _name, _fraction: None,
        receive: Receiver | None = None,
    ) -> Evaluation:
        request, runs, findings = self._request, [], dict[tuple[str, ThreatModel], Finding]()
        with opened(model, images, request.threats[0], conditions) as first:
            sessions = [first, *map(first.under, request.threats[1:])]
            aims: list[Tensor | None] = [None]
            if request.targets is not None:
                aims.append(choose_targets(request.targets, images.labels, first.classes, first.seed))
            clean = StepResult(inspect_in(first), {"predicted": first.clean.predicted})
            for session, (name, measurement) in product(sessions, self._measurements.items()):
                job = replace(job_of(first), progress=partial(progress, name))
                findings[name, session.threat] = open_measurement(measurement).run(session, job)
            for toward, session, (name, attack) in product(aims, sessions, self._attacks.items()):
                extras = Extras(
                    targets=toward,
                    receive=receive if toward is None or not receive else partial(_if_broken, receive),
                    needs_strong_images=request.keeps_images,
                    progress=partial(progress, name if toward is None else name + TARGETED),
                )
                runs.append(
                    AttackRun(name, session.threat, toward is not None, attack_in(session, attack, extras))
                )
        return summarise(images.labels, clean, runs, findings)


def _if_broken(receive: Receiver, rows: Tensor, x_adv: Tensor, broken: Tensor) -> None:
    """Passes on only the broken images, since a targeted attack's failure is no image's best try."""
    receive(rows[broken], x_adv[broken], broken[broken])


def job_of(session: Session) -> Job:
    return Job(
        Component(name="tensors"),
        describe("tensors", session.images, classes_found=session.classes, classes=None),
    )
