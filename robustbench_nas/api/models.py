"""Finding a trained model, in its file or by its row."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.paths import PathLike, user_path
from robustbench_nas.models.api import read_model
from robustbench_nas.models.export.exporting import export_model
from robustbench_nas.models.io.onnx_models import read_onnx
from robustbench_nas.models.io.onnx_names import names_onnx, onnx_name
from robustbench_nas.store.run_folder import RunFolder


def load_model(
    path: PathLike,
    *,
    row: str | int | None = None,
    seed: int | None = None,
    grid: str | None = None,
    plugins: Sequence[Any] = (),
) -> nn.Module:
    """Load a model that rbnas trained, on the CPU, in eval mode. It takes pixels in [0, 1].

    `path` is its file, or a run folder. There `row` names a row of the leaderboard, as "network + defense" or
    by its place, and `seed` one of its models. By default that is the first, of the grid that ran last.

    `path` may also be any classifier's `.onnx` file, which needs the extra `onnx`. It takes images as
    (N, C, H, W), with the pixels that the file takes.

    A model file never runs code by itself. If it needs a network, op, space or defense that is not
    installed, list that in `plugins`, as `file.py:name` or as the object itself.

    >>> rb.load_model(model_file)(images).shape[1]
    10
    >>> by_name = rb.load_model(run_folder, row=report.leaderboard[0].rows[0].name)
    """
    file = user_path(path)
    if file.is_dir():
        # Reports take a moment to import, and a file needs none of that.
        from robustbench_nas.reporting.report import load_report
        from robustbench_nas.reporting.rows import model_file

        run = RunFolder(file, grid)
        file = model_file(load_report(run), run, row, seed)
    elif (row, seed, grid) != (None, None, None):
        raise InputError(f"{file} is no run folder, so it has no rows, seeds or grids to choose from.")
    elif names_onnx(str(file)):
        return read_onnx(onnx_name(str(file)))
    return read_model(file, plugins=plugins)


def export_stored(path: PathLike, to: PathLike, **which: Any) -> None:
    """Exports a stored model. `which` are the further arguments of `load_model`."""
    export_model(load_model(path, **which), to)
