"""From the text of a `norm` to the plugin that it names."""

from pathlib import Path
from typing import Any

from robustbench_nas.core.component import Component
from robustbench_nas.core.errors import InputError
from robustbench_nas.plugins.components import create, is_built_in, names_a_plugin, resolve
from robustbench_nas.plugins.objects import label
from robustbench_nas.plugins.registry import available


def resolve_threat(text: str, base: Path) -> tuple[str, Component | None]:
    """Returns what tables call it, and its plugin unless that is built in."""
    if is_built_in("threats", name := str(text).lower()):
        return name, None
    if not (isinstance(text, str) and names_a_plugin("threats", text)):
        raise InputError(f"Unknown norm {text!r}. Choose from: {', '.join(available('threats'))}.")
    plugin = resolve("threats", text, base)
    # A file's name stays, so that no threat of the user's passes for a built-in one.
    options = ",".join(f"{key}={value}" for key, value in plugin.options.items())
    return f"{plugin.name}:{options}".removesuffix(":"), plugin


def open_threat(plugin: Component) -> Any:
    if not hasattr(threat := create("threats", plugin), "climb"):
        raise InputError(f"The threat {label(plugin.name)} must be a subclass of robustbench_nas.Threat.")
    return threat
