"""Times a whole report of 1,000 and of 10,000 stages: `python -m tests.reporting.scale`."""

import random
import resource
import tempfile
import time
from pathlib import Path

from robustbench_nas.core.records import Epoch, ModelResult, SearchResult, Trial
from robustbench_nas.reporting.report import load_report, write_report
from tests.reporting.runs import GENOTYPE, FakeRun, on_screen

IMAGES = 10_000
SEARCH = SearchResult(
    genotype=GENOTYPE, trials=[Trial(choice=[1] * 60, reward=0.5)] * 141, distinct_networks=141
)
MODEL = ModelResult(parameters=89_000, epochs=[Epoch(loss=1, clean=0.5, robust=0.5)] * 200)


def fill(root, stages):
    """Five stages a row, with records of the paper's size. No search is shared, which is the slow case."""
    run, stream = FakeRun(root, IMAGES), random.Random(0)
    rows = []
    for index in range(stages // 5):
        outcomes = {column: stream.getrandbits(IMAGES) for column in "AB"}
        rows.append(run.row(f"n{index}", {"search": SEARCH, "model": MODEL, **outcomes}, strategy="abandit"))
    run.table(*rows)
    run.table(*rows, name="cross", layout="cross")
    run.save()
    return run.folder


def main():
    for stages in (1_000, 10_000):
        with tempfile.TemporaryDirectory() as root:
            folder = fill(Path(root), stages)
            start = time.process_time()
            report = load_report(folder)
            write_report(report, folder.root / "report")
            on_screen(report)
            seconds = time.process_time() - start
        megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024
        print(f"{stages:,} stages: {seconds:.1f} CPU s, peak {megabytes} MB")


if __name__ == "__main__":
    main()
