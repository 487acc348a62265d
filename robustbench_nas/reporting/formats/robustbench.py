"""A row of the leaderboard as RobustBench's model-info JSON."""

from typing import Any

from robustbench_nas.core.errors import InputError
from robustbench_nas.core.results import Outcome
from robustbench_nas.core.robustbench import AUTOATTACK
from robustbench_nas.core.verdict import worst_case_accuracy
from robustbench_nas.reporting.results.model_groups import ModelGroups
from robustbench_nas.reporting.results.run_results import RunResults
from robustbench_nas.reporting.results.stage_results import StageResults
from robustbench_nas.reporting.rows import find_row, model_key
from robustbench_nas.reporting.tables.legend import heading
from robustbench_nas.store.run_folder import RunFolder


def model_info(report: RunResults, run: RunFolder, row: str | None, seed: int | None) -> dict[str, Any]:
    """Describes one seed's model, as RobustBench lists single ones. The author fills the empty fields."""
    setting, entry = find_row(report, row)
    if setting.threat.smoothing:
        raise InputError("That row is smoothed, and RobustBench lists no random models. Choose another.")
    manifest = run.manifest()
    results = StageResults(run, manifest)
    model = ModelGroups(manifest, results).of(setting).models[model_key(entry, seed)]
    outcomes = results.outcomes(model.outcomes)
    if not model.attacks:
        raise InputError("That model has faced no attack. Add one to the grid.")
    if len(outcomes) < len(model.outcomes) or set(entry.attacks) - set(model.attacks.values()):
        raise InputError("That model has not faced all of its attacks yet. Run the bench command again.")
    original = [found for found in outcomes if found.attack == AUTOATTACK and found.family != "transfer"]
    if not original:
        raise InputError(
            "RobustBench ranks by AutoAttack, which that model has not faced. Add the attack autoattack, "
            "and run the command that made this folder again."
        )
    notes = [f"{heading(setting)}.", f"'reported' is the worst case over: {', '.join(entry.attacks)}."]
    notes += [f"Reduced run: {report.run.reduced}"] if report.run.reduced else []
    notes += dict.fromkeys(f"Warning: {warning.code}." for warning in entry.warnings)
    return {
        "link": "",
        "name": entry.name,
        "authors": "",
        "additional_data": False,
        "number_forward_passes": 1,
        "dataset": setting.dataset,
        "venue": "",
        "architecture": entry.network,
        "eps": setting.threat.budget,
        "clean_acc": _percent([found for found in outcomes if found.family == "clean"]),
        "reported": _percent(outcomes),
        "autoattack_acc": _percent(original),
        "footnote": " ".join(notes),
    }


def _percent(outcomes: list[Outcome]) -> str:
    return f"{100 * worst_case_accuracy(outcomes):.2f}"
