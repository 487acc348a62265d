"""Time and memory to plan and report grids of 1,000 and 10,000 stages: python -m benchmarks.scale

Each figure is a whole command in a new process, imports included. No stage is computed: the results
that get reported are random stand-ins of the paper's size, written to a temporary folder.
"""

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from robustbench_nas.core.records import Environment, Record
from robustbench_nas.core.results import Epoch, ModelResult, Outcome
from robustbench_nas.grids.grid import load_grid
from robustbench_nas.planning.plan import make_plan
from robustbench_nas.planning.storing import store_manifest
from robustbench_nas.store.run_folder import RunFolder

IMAGES = 10_000
MODEL = ModelResult(parameters=1, epochs=(Epoch(loss=1, clean=0.5, robust=0.5),) * 200)
SEEDS = 5
STAGES_PER_ROW = 5 * SEEDS
# A child's peak memory starts at its parent's, so a small process stands in between.
LAUNCHER = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], stdout=subprocess.DEVNULL, check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def write_grid(path: Path, stages: int) -> None:
    defenses = [f"trades:beta={beta}" for beta in range(1, stages // STAGES_PER_ROW + 1)]
    path.write_text(
        f'dataset = "digits"\neps = 0.1\nseeds = {SEEDS}\n'
        f'models = ["lenet"]\nattacks = ["fgsm", "pgd"]\ndefenses = {defenses}\n'
    )


def fill_with_stand_ins(run: RunFolder, grid_file: Path) -> int:
    grid = load_grid(str(grid_file))
    plan, draw = make_plan(grid, (), None), random.Random(0)
    store_manifest(run, plan, grid, "stand-ins", None)
    environment = Environment(device="cpu", hardware="none", threads=1, versions={})
    for key, spec in plan.specs.items():
        outcome = Outcome(
            attack="any", family="other", images=IMAGES, correct=f"{draw.getrandbits(IMAGES):x}"
        )
        result = MODEL if spec.kind == "train" else outcome
        run.stage(key).write_record(Record(key=key, result=result, seconds=1, environment=environment))
    return len(plan.specs)


def measure(*arguments: object) -> str:
    started = time.perf_counter()
    command = [sys.executable, "-c", LAUNCHER, sys.executable, "-m", "robustbench_nas", *map(str, arguments)]
    kilobytes = int(subprocess.check_output(command))
    return f"{time.perf_counter() - started:5.1f} s, {kilobytes / 1024:5.0f} MB"


def main() -> None:
    for size in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            grid, run = Path(folder, "grid.toml"), RunFolder(Path(folder, "run"))
            write_grid(grid, size)
            planning = measure("bench", "--grid", grid, "--out", run.root, "--dry-run")
            stages = fill_with_stand_ins(run, grid)
            print(f"{stages:>6,} stages: plan {planning}; report {measure('report', run.root)}", flush=True)


if __name__ == "__main__":
    main()
