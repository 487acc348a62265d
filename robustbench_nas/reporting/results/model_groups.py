"""Each model's stages, gathered from all tables and grouped with those it can be compared with."""

from collections.abc import Iterable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace

from pydantic import Field

from robustbench_nas.core.manifest import CERTIFY, ImageSet, Manifest, Row
from robustbench_nas.core.results import ResultWarning
from robustbench_nas.core.text import counted
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.core.values import Frozen
from robustbench_nas.core.verdict import compare_outcomes, worst_case, worst_case_accuracy
from robustbench_nas.core.warning_codes import Code
from robustbench_nas.reporting.results.stage_results import StageResults
from robustbench_nas.reporting.results.statistic import Missing, distinct

_CHECK_GAP = 0.3
_LOST_RECORD = Code.LOST_RECORD(
    "The record of this model's search or training is missing or damaged, so any warning in it "
    "can't be shown. Run the same bench command again to rebuild it.",
)


class Setting(Frozen):
    """The test images and the threat model. Accuracies can be compared only within one setting."""

    dataset: str
    test_set: str
    threat: ThreatModel
    images: int | None
    """How many test images there are, or None until an evaluation is done."""
    also: tuple[ThreatModel, ...] = Field((), exclude_if=lambda threats: not threats)
    """Further threat models, under all of which an image must survive too."""

    @property
    def threats(self) -> str:
        return " and ".join(map(str, (self.threat, *self.also)))


@dataclass
class ModelStages:
    """The keys of the stages that built and evaluated one model."""

    built_by: tuple[str, ...]
    clean: str
    evaluated_as_trained: bool
    attacks: dict[str, str] = field(default_factory=dict)
    """The column name of each attack, by its stage key."""
    earlier: dict[str, None] = field(default_factory=dict)
    proof: str | None = None
    by_threat: tuple[tuple[str, ...], ...] = ()
    """If it joins several threats, these are its outcomes under each. Attacks compare only within one."""

    @property
    def outcomes(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((self.clean, *self.attacks, *self.earlier)))


class ModelGroup:
    """The models of one setting, by their stage keys."""

    def __init__(self, rows: list[Row], results: StageResults, images: ImageSet) -> None:
        self.images = images
        self.models: dict[str, ModelStages] = {}
        for eps, run in ((row.training_eps, run) for row in rows for run in row.runs):
            built_by = (run.search, run.model) if run.search else (run.model,)
            model = self.models.setdefault(run.model, ModelStages(built_by, run.clean, eps is None))
            for column, key in run.attacks.items():
                model.attacks.setdefault(key, column)
            model.proof = model.proof or run.measurements.get(CERTIFY)
            model.earlier |= dict.fromkeys(results.done(run.earlier))
        self.warnings_by_model = {key: _model_warnings(model, results) for key, model in self.models.items()}
        done = results.outcomes(key for model in self.models.values() for key in model.outcomes)
        self.setting = Setting(
            dataset=rows[0].dataset,
            test_set=rows[0].test_set,
            threat=rows[0].threat,
            images=done[0].images if done else None,
        )

    def joined(self, others: Sequence["ModelGroup"]) -> "ModelGroup":
        """Returns the group of the models that were attacked in all these settings."""
        groups, joint = (self, *others), copy(self)
        joint.setting = self.setting.model_copy(update={"also": tuple(one.setting.threat for one in others)})
        joint.models, joint.warnings_by_model = {}, {}
        for key, model in self.models.items():
            if all(key in group.models and group.models[key].attacks for group in groups):
                attacks = {
                    stage: f"{name} ({group.setting.threat.norm})"
                    for group in groups
                    for stage, name in group.models[key].attacks.items()
                }
                earlier = {stage: None for group in groups for stage in group.models[key].earlier}
                parts = tuple(group.models[key].outcomes for group in groups)
                joint.models[key] = replace(
                    model, attacks=attacks, earlier=earlier, proof=None, by_threat=parts
                )
                joint.warnings_by_model[key] = [one for group in groups for one in group.model_warnings(key)]
        return joint

    def model_warnings(self, key: str) -> tuple[ResultWarning, ...]:
        return tuple(self.warnings_by_model[key])

    def warnings(self, row: Row) -> tuple[ResultWarning, ...]:
        """Returns the warnings about the row's models, as opposed to those about one attack on them."""
        return distinct(warning for run in row.runs for warning in self.warnings_by_model[run.model])


def _model_warnings(model: ModelStages, results: StageResults) -> list[ResultWarning]:
    outcomes = results.outcomes(model.outcomes)
    warnings: list[ResultWarning] = []
    for stage in map(results.summary, model.built_by):
        if not isinstance(stage, Missing):
            warnings += stage.warnings
            if stage.held_out is not None and outcomes and model.evaluated_as_trained:
                warnings += _fooled_check(stage.held_out, worst_case_accuracy(outcomes))
        elif outcomes:
            warnings.append(_LOST_RECORD)
    own = results.outcomes((model.clean, *model.attacks))
    if (
        model.earlier
        and len(own) > len(model.attacks)
        and (more := (worst_case(own) & ~worst_case(outcomes)).bit_count())
    ):
        message = f"The worst case also counts {counted(more, 'image')} that earlier commands' attacks broke."
        warnings.append(Code.EARLIER_ATTACKS(message))
    return warnings + compare_outcomes(outcomes)


def _fooled_check(held_out: float, tested: float) -> list[ResultWarning]:
    if held_out - tested <= _CHECK_GAP:
        return []
    message = (
        f"The PGD check during training left {held_out:.1%} correct, but the attacks leave {tested:.1%}. "
        "That check was too weak: raise train.check_steps. If the network was trained against an attack, it "
        "may have learned to beat coarse ones alone. Then its results say more about its training than "
        "about its architecture: train with more and smaller steps."
    )
    return [Code.TRAINING_CHECK_WEAK(message)]


class ModelGroups:
    def __init__(self, manifest: Manifest, results: StageResults) -> None:
        grouped = _by_setting(row for table in manifest.tables for row in table.rows)
        self._groups = {
            key: ModelGroup(rows, results, manifest.test_sets.get(rows[0].test_set, ImageSet()))
            for key, rows in grouped.items()
        }

    def of(self, setting: Setting) -> ModelGroup:
        return self._groups[setting.dataset, setting.test_set, setting.threat]

    def split(self, rows: Iterable[Row]) -> list[tuple[ModelGroup, list[Row]]]:
        """Returns the rows of each group, in the order of first appearance."""
        return [(self._groups[key], members) for key, members in _by_setting(rows).items()]


def _by_setting(rows: Iterable[Row]) -> dict[tuple[str, str, ThreatModel], list[Row]]:
    groups: dict[tuple[str, str, ThreatModel], list[Row]] = {}
    for row in rows:
        groups.setdefault((row.dataset, row.test_set, row.threat), []).append(row)
    return groups
