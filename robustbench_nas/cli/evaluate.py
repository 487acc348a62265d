"""rbnas evaluate and rbnas compare-attacks: models that come with their weights."""

import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

import typer

from robustbench_nas.cli.evaluation_options import EvaluationOptions
from robustbench_nas.cli.evaluation_output import print_summary, summary_of
from robustbench_nas.cli.launch import command_line
from robustbench_nas.cli.options import Json, Out, stderr, stdout, tell
from robustbench_nas.core.errors import InputError
from robustbench_nas.core.manifest import CERTIFY, DETAILS
from robustbench_nas.core.text import printable
from robustbench_nas.core.values import parse_number
from robustbench_nas.plugins.options import quoted

BELOW_THRESHOLD, UNRELIABLE = 3, 4


def evaluate(
    options: EvaluationOptions,
    attack: Annotated[
        list[str] | None, typer.Option(help="Such as pgd:steps=20. Repeatable.", show_default="cascade")
    ] = None,
    target: Annotated[
        str | None, typer.Option(metavar="random|next|N", help="Run each attack toward this class too.")
    ] = None,
    certify: Annotated[
        bool, typer.Option("--certify", help="Also prove what can be proved, for a lower bound.")
    ] = False,
    sigma: Annotated[
        str | None, typer.Option(help="Attack and certify MODEL smoothed with this much noise. It needs l2.")
    ] = None,
    measure: Annotated[
        list[str] | None, typer.Option(help="A further measurement, such as file.py:name. Repeatable.")
    ] = None,
    distances: Annotated[
        bool,
        typer.Option("--distances", help="Find each image's smallest perturbation, for a curve over eps."),
    ] = False,
    corruptions: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Also evaluate these, laid out as CIFAR-10-C or ImageNet-C."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Store, resume and report here. Commands add up.")
    ] = None,
    fail_under: Annotated[
        str | None,
        typer.Option(help="Exit with 3 below this robust accuracy, such as 80%, and 4 if it is unreliable."),
    ] = None,
    save_images: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write adversarial.npz and examples.png here.")
    ] = None,
    stand_in: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL", help="Follow this model's gradients. It shares --weights, --mean and --std."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Measure a model's robust accuracy, and warn of whatever could make it wrong."""
    threshold, measurements = _fraction(fail_under), list(measure or ())
    if certify or sigma is not None:
        measurements.append(CERTIFY)
    if distances:
        measurements.append("distances")
    if corruptions:
        measurements.append(f"corruptions:folder={quoted(str(corruptions))}")
    request = options.request(
        sigma,
        attacks=list(dict.fromkeys(attack or ["cascade"])),
        measurements=measurements,
        targets=int(target) if target and target.isdecimal() else target,
        keeps_images=save_images is not None,
    )

    from robustbench_nas.api.named_evaluation import evaluate_named

    execution = options.execution(options.workers, options.threads or 1)
    # Users' code may print, and standard output is for the result.
    with redirect_stdout(sys.stderr):
        found, stored = evaluate_named(
            options.under_test(stand_in),
            request,
            execution,
            out,
            save_images,
            command_line(),
            stderr(),
            needs_workers=bool(options.workers or options.threads),
        )
    if not found:
        raise typer.Exit(1)
    if not (stored or options.label):
        found = [found[0]._replace(model=options.models[0])]
    if as_json:
        summaries = [summary_of(one, options.seed) for one in found]
        whole = summaries[0] if len(found) == 1 else {"format": 1, "evaluations": summaries}
        typer.echo(
            json.dumps(whole | (stored.report.model_dump(mode="json", include={"details"}) if stored else {}))
        )
    else:
        for one in found:
            print_summary(one)
        if stored:
            from robustbench_nas.reporting.terminal import print_details

            print_details(
                stored.report, stdout(), lambda name: name == "norms" or name not in (*DETAILS, CERTIFY)
            )
            where = (
                f"The report is in {stored.run.folder.report_folder}; start with index.html." if out else None
            )
            typer.echo(
                printable(f"\n{where or 'For a report with plots, and to be able to resume, add --out DIR.'}")
            )
    if (lowest := min(one.result.robust_accuracy for one in found)) < threshold - 1e-12:
        tell(f"Robust accuracy {lowest:.2%} is below {threshold:.2%}.")
        raise typer.Exit(BELOW_THRESHOLD)
    if fail_under is not None and (
        codes := sorted({code for one in found for code in one.result.unreliable})
    ):
        tell(f"The robust accuracy cannot pass, because it is unreliable: {', '.join(codes)}.")
        raise typer.Exit(UNRELIABLE)


def compare_attacks(
    options: EvaluationOptions,
    attack: Annotated[
        list[str] | None,
        typer.Option(
            help="A name or file.py:name. Repeatable.", show_default="pgd, apgd-ce, apgd-t, cascade"
        ),
    ] = None,
    out: Out = Path("runs/compare-attacks"),
    as_json: Json = False,
) -> None:
    """Count each attack's passes and successes on the same images. The same command resumes."""
    from robustbench_nas.api.evaluation import USUAL_RIVALS
    from robustbench_nas.api.stored_evaluation import stored_evaluation
    from robustbench_nas.reporting.terminal import print_details

    request = options.request(attacks=list(dict.fromkeys(attack or USUAL_RIVALS)), counts_passes=True)
    execution = options.execution(options.workers, options.threads or 1)
    with (
        redirect_stdout(sys.stderr),
        stored_evaluation(options.under_test(), request, execution, out, command_line(), stderr()) as stored,
    ):
        (table,) = (table for table in stored.report.details if table.name == "attacks")
    if as_json:
        typer.echo(json.dumps({"format": 1, **table.model_dump(mode="json")}))
    else:
        print_details(stored.report, stdout(), lambda name: name == table.name)
        typer.echo(printable(f"\nThe plots are in {stored.run.folder.report_folder}; start with index.html."))
    if stored.failures:
        raise typer.Exit(1)


def _fraction(text: str | None) -> float:
    """Parses an accuracy as a fraction. A number above 1, or with a percent sign, is in percent."""
    if text is None:
        return 0.0
    try:
        value = parse_number(text.strip().removesuffix("%"))
    except ValueError:
        value = -1
    if not 0 <= value <= 100:
        raise InputError(f"--fail-under is an accuracy such as 0.8 or 80%, not {text!r}.")
    return value / 100 if value > 1 or "%" in text else value
