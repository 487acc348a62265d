"""Running each kind of plugin's checks, and wording what they find."""

from collections.abc import Callable
from functools import partial
from typing import Any

from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.plugins.components import create, resolve
from robustbench_nas.plugins.objects import named
from robustbench_nas.plugins.registry import Kind
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.testing import attacks, defenses, ops, scorers, spaces, strategies
from robustbench_nas.testing.faults import Cases, Factory, FaultError

CONTRACTS: dict[Kind, Callable[[Factory], Cases]] = {
    "ops": ops.cases,
    "strategies": strategies.cases,
    "spaces": spaces.cases,
    "scorers": scorers.cases,
    "defenses": defenses.cases,
    "attacks": attacks.cases,
}


def find_faults(kind: Kind, plugin: str | Callable[..., Any]) -> list[str]:
    """Each fault once, with the first case that showed it."""
    name = named(kind, plugin)
    factory = partial(create, kind, resolve(kind, name))
    faults: dict[str, str] = {}
    for case, check in CONTRACTS[kind](factory):
        try:
            with seeded_globals(0):
                check()
        except InputError:
            raise  # It lacks an option or an extra, which is no fault of the plugin.
        except FaultError as error:
            faults.setdefault(str(error), case)
        except PluginError as error:  # Its message begins with the plugin's name, which is known here.
            faults.setdefault(str(error).split(": ", 1)[-1], case)
        except Exception as error:
            faults.setdefault(f"it raised {type(error).__name__}: {error}", case)
    return [f"With {case}, {fault.removesuffix('.')}." for fault, case in faults.items()]
