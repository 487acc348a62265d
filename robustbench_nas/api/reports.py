"""`rb.load_report`, which needs no torch."""

import os

from robustbench_nas.core.paths import user_path
from robustbench_nas.reporting import report as reporting
from robustbench_nas.store.run_folder import RunFolder


def load_report(folder: str | os.PathLike[str], *, grid: str | None = None) -> reporting.Report:
    """Read the results in a run folder, finished or not. Nothing is written.

    If several grids share the folder, `grid` names one; the default is the latest.

    >>> rb.load_report(run_folder).records()[0]["attack"]
    'clean'
    """
    return reporting.load_report(RunFolder(user_path(folder), grid=grid))
