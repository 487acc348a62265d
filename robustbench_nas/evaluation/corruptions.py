"""Accuracy under common corruptions, by kind and severity."""

from robustbench_nas.core.results import CorruptionResult
from robustbench_nas.data.corruptions import SEVERITIES, Corruptions
from robustbench_nas.evaluation.pools import Progress, Saver
from robustbench_nas.evaluation.session import Session
from robustbench_nas.evaluation.subject import nan_caveats


def measure_corruptions(
    session: Session, corruptions: Corruptions, limit: int | None, progress: Progress, saver: Saver
) -> CorruptionResult:
    state = saver.restore() or {"accuracy": {}, "nans": 0, "images": 0}
    for kind in [kind for kind in corruptions.kinds if kind not in state["accuracy"]]:
        verdicts = [session.judge(corruptions.load(kind, level, limit)) for level in range(1, SEVERITIES + 1)]
        state["accuracy"][kind] = [int(found.correct.sum()) / len(found.correct) for found in verdicts]
        state["nans"] += sum(int(found.nan.sum()) for found in verdicts)
        state["images"] = len(verdicts[0].correct)
        if saver.due():
            saver.save(state)
        progress(len(state["accuracy"]) / len(corruptions.kinds))
    warnings = tuple(nan_caveats(state["nans"], "corrupted"))
    return CorruptionResult(images=state["images"], accuracy=state["accuracy"], warnings=warnings)
