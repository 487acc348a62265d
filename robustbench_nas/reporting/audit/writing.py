"""An audit as a table, a scatter plot and files."""

import math
from pathlib import Path

from matplotlib.figure import Figure

from robustbench_nas.reporting.audit.findings import Audit, ScorerFindings
from robustbench_nas.reporting.formats.latex import as_latex
from robustbench_nas.reporting.formats.markdown import as_markdown
from robustbench_nas.reporting.plots.canvas import finished, new_figure, short, styled
from robustbench_nas.reporting.tables.legend import BLANK
from robustbench_nas.reporting.tables.text_table import Cell, Header, Section, TextTable
from robustbench_nas.store.atomic import write_atomically
from robustbench_nas.store.samples import TrainedSample

_TRUTHS = {"loss": "adversarial loss", "robust": "accuracy under PGD", "clean": "clean accuracy"}
_HEADERS = ("Tau", "95% interval", "Regret", "Of top third", "Seconds", "Of a training")


def write_audit(audit: Audit, sample: TrainedSample, folder: Path) -> None:
    table = audit_table(audit)
    with styled():
        plot = finished(_scatter(audit), "scores", table.title, ())
    files: dict[str, str | bytes] = {
        "audit.md": as_markdown(table, provenance(audit)),
        "audit.tex": as_latex(table, provenance(audit)),
        "audit.json": audit.model_dump_json(indent=1),
        "scores.svg": plot.svg,
        "scores.pdf": plot.pdf,
        "sample.json": sample.model_dump_json(),
    }
    for name, content in files.items():
        write_atomically(folder / name, content)


def provenance(audit: Audit) -> list[str]:
    return [f"Command: {audit.command}", f"Hardware: {'; '.join(audit.hardware)}"]


def audit_table(audit: Audit) -> TextTable:
    heading = f"Measured: {audit.dataset}, {audit.threat}, {len(audit.truth)} networks"
    seeds = f"the mean of {audit.seeds} trainings" if audit.seeds > 1 else "from one training"
    ceiling = "With one seed, the ceiling that seed noise sets on tau is unknown."
    if audit.ceiling is not None:
        ceiling = (
            f"Seed noise sets a ceiling: a perfect scorer would reach a tau of about {audit.ceiling:.2f}."
        )
    left_out = [f"Networks left out because a training diverged: {audit.diverged}."] if audit.diverged else []
    return TextTable(
        title=f"Audit of scorers on the space {audit.space}",
        headers=[
            Header("Scorer", numeric=False),
            *(Header(title, block="figures") for title in _HEADERS),
            Header("Verdict", numeric=False, block="verdict"),
        ],
        sections=[Section(heading, [_cells(row, audit) for row in audit.scorers])],
        reduced=None,
        warnings=[audit.verdict, *left_out, *audit.warnings],
        notes=[
            f"The truth is {_TRUTHS[audit.objective]} on {audit.held_out:,} held-out training images, "
            f"{seeds} of {audit.training_seconds:,.1f} s. The attack is PGD-{audit.check_steps}.",
            f"Tau is Kendall's rank correlation with the truth. {ceiling}",
            "Regret is how far the top-scored network, or the best of the top-scored third, is from the "
            f"best. A random pick has {_gap(audit.random_regret, audit)}, and a random third "
            f"{_gap(audit.random_regret_of_third, audit)}.",
            "Seconds are for one network.",
        ],
        name="audit",
    )


def _gap(gap: float, audit: Audit) -> str:
    return f"{gap:.3f}" if audit.objective == "loss" else f"{100 * gap:.1f}"


def _cells(row: ScorerFindings, audit: Audit) -> list[Cell]:
    return [
        Cell(row.scorer),
        BLANK if row.tau is None else Cell(f"{row.tau:.2f}"),
        Cell("{:.2f} to {:.2f}".format(*row.interval)) if row.interval else BLANK,
        Cell(_gap(row.regret, audit)),
        Cell(_gap(row.regret_of_top_third, audit)),
        Cell(f"{row.seconds:,.1f}"),
        BLANK if row.cost_share is None else Cell(f"{row.cost_share:.2f}"),
        Cell(row.verdict),
    ]


def _scatter(audit: Audit) -> Figure:
    across = min(3, len(audit.scorers))
    down = math.ceil(len(audit.scorers) / across)
    figure = new_figure(3 * across, 2.6 * down)
    is_loss = audit.objective == "loss"
    for number, row in enumerate(audit.scorers):
        axes = figure.add_subplot(down, across, number + 1)
        axes.plot(row.scores, [value if is_loss else 100 * value for value in audit.truth], "o", markersize=4)
        axes.set(xlabel=short(row.scorer), title="" if row.tau is None else f"tau {row.tau:.2f}")
        axes.locator_params(nbins=4)
        axes.yaxis.set_inverted(is_loss)  # The better networks are then always at the top.
        if number % across == 0:
            axes.set_ylabel(f"Final {_TRUTHS[audit.objective]}" + ("" if is_loss else " (%)"))
    return figure
