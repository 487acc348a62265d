"""rbnas check."""

from typing import Annotated

import typer

from robustbench_nas.cli.options import stdout
from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.text import printable
from robustbench_nas.plugins.options import PluginRef
from robustbench_nas.plugins.registry import available, singular

_KINDS = "op, strategy, space, scorer, defense or attack"


def check(
    name: Annotated[str, typer.Argument(help="A plugin, with any options.")],
    kind: Annotated[str | None, typer.Option(help=f"{_KINDS}.", show_default="all of that name")] = None,
) -> None:
    """Test a plugin against its contract, and say what is wrong."""
    from robustbench_nas.plugins.components import in_a_file, names_a_plugin
    from robustbench_nas.testing.contracts import CONTRACTS, find_faults

    kinds = [group for group in CONTRACTS if kind in (None, group, singular(group))]
    if not kinds:
        raise InputError(f"There is no contract for {kind!r}. Choose from {_KINDS}.")
    if not (found := [group for group in kinds if names_a_plugin(group, name)]):
        bare, known = PluginRef.parse(name).name, [known for group in kinds for known in available(group)]
        raise InputError(f"There is no {kind or 'plugin'} {bare!r} to check. {suggest(bare, known)}")
    if len(found) > 1 and in_a_file(found[0], name):
        raise InputError(f"Say what {name} is: add --kind with {_KINDS}.")
    try:
        faults = {group: find_faults(group, name) for group in found}
    except InputError as error:
        hint = " To check one kind of plugin of this name, add --kind." * (len(found) > 1)
        raise InputError(f"{error}{hint}") from None
    for group, lines in faults.items():
        verdict = "breaks its contract:" if lines else "keeps its contract."
        stdout().print(printable("\n- ".join([f"The {singular(group)} {name} {verdict}", *lines])))
    if any(faults.values()):
        raise typer.Exit(1)
