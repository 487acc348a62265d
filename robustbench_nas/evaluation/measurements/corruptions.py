"""Accuracy under common corruptions, by kind and severity."""

from dataclasses import dataclass

from robustbench_nas.core import figures
from robustbench_nas.core.digests import file_digest
from robustbench_nas.core.paths import user_path
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import digest
from robustbench_nas.data.reading.corruptions import SEVERITIES, Corruptions
from robustbench_nas.evaluation.measurements.protocol import Finding, Job, Measurement
from robustbench_nas.evaluation.model_under_test import nan_warnings
from robustbench_nas.evaluation.session import Session


@dataclass(frozen=True, kw_only=True)
class CommonCorruptions(Measurement):
    """Accuracy on the images in `folder`, which is laid out as CIFAR-10-C or ImageNet-C."""

    passes = 0.4 * 19 * SEVERITIES
    folder: str

    def keyed(self, threat: ThreatModel) -> ThreatModel:
        return threat.with_eps(0) if threat.smoothing else ThreatModel.parse(0)

    def fingerprint(self, job: Job) -> str:
        found = Corruptions(user_path(self.folder), job.dataset, job.info)
        found.load(next(iter(found.kinds)), 1, 1)
        return digest([found.listing(), {file.name: file_digest(file) for file in found.array_files}])

    def run(self, session: Session, job: Job) -> Finding:
        found = Corruptions(user_path(self.folder), job.dataset, job.info)
        state = (job.saver.restore() if job.saver else None) or {"accuracy": {}, "nans": 0, "images": 0}
        for kind in [kind for kind in found.kinds if kind not in state["accuracy"]]:
            verdicts = [
                session.verdicts(found.load(kind, level + 1, job.limit)) for level in range(SEVERITIES)
            ]
            state["accuracy"][kind] = [int(one.correct.sum()) / len(one.correct) for one in verdicts]
            state["nans"] += sum(int(one.nan.sum()) for one in verdicts)
            state["images"] = len(verdicts[0].correct)
            if job.saver and job.saver.due():
                job.saver.save(state)
            job.progress(len(state["accuracy"]) / len(found.kinds))
        warnings = nan_warnings(state["nans"], "corrupted")
        measured = figures.of_corruptions(state["accuracy"], state["images"], warnings)
        return Finding(measured.model_copy(update={"scope": session.threat.qualified(measured.scope)}), {})
