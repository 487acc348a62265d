"""From a name in a block to a plugin with all its options."""

from contextlib import suppress
from pathlib import Path

from robustbench_nas.core.component import Component, UsedFile
from robustbench_nas.core.errors import InputError, suggest
from robustbench_nas.core.keys import LEFT_OUT_OPTIONS
from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.grids.schema import Block
from robustbench_nas.plugins.components import create, names_a_plugin, resolve
from robustbench_nas.plugins.options import PluginRef
from robustbench_nas.plugins.registry import Kind, available, singular
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.training.choosing.defaults import attack_options
from robustbench_nas.training.step.defense_state import parameters_to_train

TRAINED = UsedFile(name="the parameters that the trainer updates", digest="1")


def resolve_plugin(block: Block, folder: Path, kind: Kind, name: str) -> Component:
    aliases = getattr(block.aliases, kind)
    known = [*aliases, *available(kind)]
    if name not in aliases and not names_a_plugin(kind, name):
        raise InputError(
            f"{kind}: unknown {singular(kind)} {name!r}. {suggest(name.partition(':')[0], known)}"
        )
    return resolve(kind, aliases.get(name, name), folder)


def resolve_defense(block: Block, folder: Path, name: str) -> Component:
    """A built-in defense's options that its name leaves out are chosen to suit the threat model."""
    defense = resolve_plugin(block, folder, "defenses", name)
    if defense.is_users:
        with suppress(Exception, SystemExit), seeded_globals(0):  # A broken plugin fails its own stages.
            if parameters_to_train(create("defenses", defense)):
                return defense.model_copy(update={"uses": (*defense.uses, TRAINED)})
        return defense
    written = PluginRef.parse(block.aliases.defenses.get(name, name)).options
    known = defense.options.keys() | LEFT_OUT_OPTIONS.get(("defenses", defense.name), {})
    threat = ThreatModel.parse(block.eps, block.norm, folder)
    suited = attack_options(threat, defense.options.get("steps", 1)) if block.chooses else {}
    if "sigma" in known:
        suited |= {"sigma": block.sigma or block.eps / 2 or defense.options["sigma"]}
        threat.smoothed(suited["sigma"])  # Another norm is refused now, and not when the training starts.
    chosen = {key: value for key, value in suited.items() if key in known and key not in written}
    return defense.model_copy(update={"options": defense.options | chosen})
