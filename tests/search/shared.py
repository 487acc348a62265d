"""A search with shared weights, run as its stage runs it."""

from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.data.datasets import resolve_dataset
from robustbench_nas.planning.resolving.inputs import Inputs
from robustbench_nas.plugins.components import resolve
from robustbench_nas.stages.context import Context
from robustbench_nas.stages.kinds.searching import SearchSpec
from robustbench_nas.store.run_folder import RunFolder
from robustbench_nas.store.stage_folder import StageFolder
from robustbench_nas.training.loop.checkpoints import Checkpoints


def shared_search(folder, strategy, settings, device, seed=0, progress=lambda _: None, cap=None, interval=0):
    digits = resolve_dataset("digits")
    data = Inputs(None).training_images(digits)[0]
    spec = SearchSpec(
        data=data,
        threads=1,
        strategy=resolve("strategies", strategy),
        defense=resolve("defenses", "fgsm-rs"),
        ops=(),
        threat=ThreatModel.parse(0.1),
        settings=settings,
        cap=cap,
        seed=seed,
        scorer=settings.scorer and resolve("scorers", settings.scorer),
    )
    stage = StageFolder(folder)
    checkpoints = Checkpoints(stage.checkpoint_file, interval)
    return spec.run(Context(RunFolder(folder), stage, device, None, checkpoints, progress)).result
