"""An evaluation in this process, which hashes and stores nothing, and examines its model once."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from torch import Tensor, nn

from robustbench_nas.core.component import Component
from robustbench_nas.core.manifest import CERTIFY
from robustbench_nas.core.request import Request
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.images import Images
from robustbench_nas.data.reading.described import describe
from robustbench_nas.evaluation.attacker_files import outside_a_grid
from robustbench_nas.evaluation.evaluator import Extras, Judged, Receiver, attack_in, setting_caveats
from robustbench_nas.evaluation.measurements.protocol import Finding, Job, by_table_name, open_measurement
from robustbench_nas.evaluation.probes.inspection import inspect_in
from robustbench_nas.evaluation.result import AttackRun, Evaluation, summarise
from robustbench_nas.evaluation.session import Conditions, Session, opened
from robustbench_nas.evaluation.subject import GradientWatch
from robustbench_nas.evaluation.targets import TARGETED, choose_targets
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.objects import label, named
from robustbench_nas.plugins.registry import Kind

_ATTACKED_THOUGH_PROVED = 16


def resolved(kind: Kind, texts: Sequence[str]) -> dict[str, Component]:
    """Two objects of one name become "name" and "name (2)"."""
    plugins: dict[str, Component] = {}
    uses: Counter[str] = Counter()
    for text in dict.fromkeys(texts):
        name = label(text)
        uses[name] += 1
        plugins[name if uses[name] == 1 else f"{name} ({uses[name]})"] = resolve(kind, text)
    return plugins


class InMemory:
    """It checks every attack before any runs. `model_file` may hold the attacker of `learned`."""

    def __init__(self, request: Request, model_file: Path | None = None) -> None:
        self._request = request
        # An object can be found by its text only for as long as the text is kept.
        self._texts = [
            [named(kind, one) for one in getattr(request, kind)] for kind in ("attacks", "measurements")
        ]
        attacks = resolved("attacks", self._texts[0])
        self._attacks = {name: outside_a_grid(attack, model_file) for name, attack in attacks.items()}
        for attack, threat in product(self._attacks.values(), request.threats):
            setting_caveats(create("attacks", attack), threat)
        self._measurements = by_table_name(resolve("measurements", text) for text in self._texts[1])

    def run(
        self,
        model: nn.Module,
        images: Images,
        conditions: Conditions,
        progress: Callable[[str, float], None] = lambda _name, _share: None,
        receive: Receiver | None = None,
    ) -> Evaluation:
        request, runs, findings = self._request, [], dict[tuple[str, ThreatModel], Finding]()
        with opened(model, images, request.threats[0], conditions) as first:
            watch, sessions = GradientWatch(first.device), [first, *map(first.under, request.threats[1:])]
            aims: list[Tensor | None] = [None]
            if request.targets is not None:
                aims.append(choose_targets(request.targets, images.labels, first.classes, first.seed))
            for session, (name, measurement) in product(sessions, self._measurements.items()):
                job = replace(job_of(first), progress=partial(progress, name))
                findings[name, session.threat] = open_measurement(measurement).run(session, job)
            for toward, session, (name, attack) in product(aims, sessions, self._attacks.items()):
                extras = Extras(
                    targets=toward,
                    receive=receive if toward is None or not receive else partial(_if_broken, receive),
                    needs_strong_images=request.keeps_images,
                    progress=partial(progress, name if toward is None else name + TARGETED),
                    watch=watch,
                    spared=_spared(findings.get((CERTIFY, session.threat))) if toward is None else None,
                )
                runs.append(
                    AttackRun(name, session.threat, toward is not None, attack_in(session, attack, extras))
                )
            # The attacks have seen more gradients than the probes would. If all were sound, a CPU saves time.
            clean = inspect_in(first, screen_first=first.device.type == "cpu" and not watch.saw_fault)
        return summarise(images.labels, Judged(clean, {"predicted": first.clean.predicted}), runs, findings)


def _spared(proof: Finding | None) -> Tensor | None:
    """Proved images need no attack. A few still get one, as a check on the proof."""
    proved = proof.per_image.get("proved") if proof else None
    return None if proved is None else proved & (proved.cumsum(0) > _ATTACKED_THOUGH_PROVED)


def _if_broken(receive: Receiver, rows: Tensor, x_adv: Tensor, broken: Tensor) -> None:
    """A targeted attack's failure is no image's best try."""
    receive(rows[broken], x_adv[broken], broken[broken])


def job_of(session: Session) -> Job:
    return Job(
        Component(name="tensors"),
        describe("tensors", session.images, classes_found=session.classes, classes=None),
    )
