"""Every attack of torchattacks, held to the threat model."""

import inspect
import io
from contextlib import redirect_stdout
from typing import Any

from torch import Tensor, nn

from robustbench_nas.attacks.adapters.common import (
    NORM_NAMES,
    count_classes,
    fall_back_to_margins,
    without_nan,
)
from robustbench_nas.attacks.gradient import reach_warnings
from robustbench_nas.attacks.randomness import ImageGenerator
from robustbench_nas.core.errors import InputError, PluginError, suggest
from robustbench_nas.core.results import AttackFamily, ResultWarning
from robustbench_nas.core.threat import NORMS, ThreatModel
from robustbench_nas.core.values import derive_seed
from robustbench_nas.core.warning_codes import Code

_BUDGETS = ("eps", "max_epsilon")
_SET_BY_RBNAS = {"model", "norm", "seed", *_BUDGETS}
_L2_ONLY = {"PGDL2", "PGDRSL2"}
_ONE_STEP = {"FGSM", "FFGSM"}
_GRADIENT_FREE = {"Square", "SPSA"}
_ITERATIVE = {"APGD", "APGDT", "BIM", "EOTPGD", "MIFGSM", "NIFGSM", "PGD", "PGDL2", "RFGSM", "UPGD"}
_FFGSM_STEP = 1.25
_MOST_TARGETS = 9  # As in AutoAttack.


class Torchattacks:
    """An attack of torchattacks, such as torchattacks:PGD,steps=20. Options go to its constructor."""

    threats = NORMS

    def __init__(self, *, name: str, **options: Any) -> None:
        catalogue = _catalogue()
        if name.lower() == "autoattack":
            raise InputError(
                "torchattacks' AutoAttack takes 10 steps where the original takes 100, so its figures do not "
                "compare with published ones. Use the attack 'autoattack', which is the original."
            )
        if name.lower() not in catalogue:
            raise InputError(f"torchattacks has no attack {name!r}. {suggest(name, catalogue)}")
        self._attack = catalogue[name.lower()]
        self._name = self._attack.__name__
        self._defaults = {
            key: item.default for key, item in inspect.signature(self._attack).parameters.items()
        }
        self._options = options
        self._budget = next((key for key in _BUDGETS if key in self._defaults), None)
        for key, value in options.items():
            self._check_option(key, value)

    def _check_option(self, key: str, value: Any) -> None:
        if key in _SET_BY_RBNAS:
            raise InputError(f"rbnas sets {key!r} of torchattacks:{self._name} itself. Leave it out.")
        if key not in self._defaults:
            offer = suggest(key, self._defaults.keys() - _SET_BY_RBNAS)
            raise InputError(f"torchattacks:{self._name} has no option {key!r}. {offer}")
        if isinstance(self._defaults[key], int | float) and not isinstance(value, int | float):
            raise InputError(f"In torchattacks:{self._name}, {key} must be a number, not {value!r}.")
        if key == "steps" and not (isinstance(value, int) and value >= 1):
            raise InputError(f"In torchattacks:{self._name}, steps must be a whole number of at least 1.")

    @property
    def family(self) -> AttackFamily:
        if self._name in _ONE_STEP or (self._name in _ITERATIVE and self._steps == 1):
            return "one-step"
        if self._name in _GRADIENT_FREE:
            return "gradient-free"
        return "iterative" if self._name in _ITERATIVE else "other"

    @property
    def passes(self) -> float:
        queries = self._options.get("n_queries", self._defaults.get("n_queries"))
        return 0.4 * queries if queries else self._steps

    @property
    def _steps(self) -> int:
        return self._options.get("steps", self._defaults.get("steps", 1))

    def warnings_about(self, threat: ThreatModel) -> list[ResultWarning]:
        if self._budget is None:
            message = (
                f"torchattacks' {self._name} knows no eps. Its images were projected into the ball, which "
                "weakens it, so this attack overstates robustness."
            )
            return [Code.UNBOUNDED_ATTACK(message)]
        if threat.norm == "l1":
            raise InputError(f"torchattacks:{self._name} does not work in l1. Use cascade or autoattack.")
        own_norm = "l2" if self._name in _L2_ONLY else "linf"
        if "norm" not in self._defaults and threat.norm != own_norm:
            raise InputError(
                f"torchattacks:{self._name} works in {own_norm} alone, but the norm is {threat.norm}."
            )
        return reach_warnings(self._steps, self._options.get("alpha"), threat)

    def __call__(
        self, model: nn.Module, x: Tensor, y: Tensor, threat: ThreatModel, generator: ImageGenerator
    ) -> Tensor:
        if threat.eps == 0:
            return x
        classes = count_classes(model, x)
        supplied = {
            **dict.fromkeys(_BUDGETS, threat.eps),
            "norm": NORM_NAMES[threat.norm],
            "n_classes": min(
                classes, _MOST_TARGETS + 1
            ),  # Its attacks aim at all but one of so many classes.
            "seed": derive_seed(int(generator.seed), int(generator.image_ids[0])) % 2**32,
            # Its own default step is for eps 8/255.
            "alpha": _FFGSM_STEP * threat.eps if self._name == "FFGSM" else threat.default_step(self._steps),
        }
        arguments = {key: value for key, value in supplied.items() if key in self._defaults} | self._options
        try:
            with redirect_stdout(io.StringIO()):  # it prints a complaint about models without weights
                attack = self._attack(model, **arguments)
            attack.set_device(x.device)
            fall_back_to_margins(attack, classes)
            x_adv = without_nan(attack(x.clone(), y), x)
        except (ValueError, TypeError, IndexError, AssertionError, ZeroDivisionError) as error:
            raise PluginError(f"torchattacks:{self._name} failed: {type(error).__name__}: {error}") from error
        return x_adv if self._budget else threat.project(x_adv, x)


def _catalogue() -> dict[str, Any]:
    """The attacks by their lower-case names, without the wrappers that take other attacks or models."""
    try:
        import torchattacks
    except ImportError:
        raise InputError(
            "This attack needs torchattacks: pip install --no-deps torchattacks. That also overwrites "
            "any package robustbench, so reinstall yours afterwards."
        ) from None
    return {
        name.lower(): attack
        for name, attack in inspect.getmembers(torchattacks, inspect.isclass)
        if attack.__module__.startswith("torchattacks.attacks.")
    }
