"""What a plugin of the user's was seen to be and to do, in a form that rounding does not change."""

from robustbench_nas.core.values import Frozen

Sketch = tuple[float, ...]
"""How far rounding may move a tensor, and then a few random projections of it."""
Part = tuple[str, tuple[Sketch, ...]]
"""A digest of what must be equal, and a sketch of each tensor of floats."""
OUTPUTS = "the outputs"


class Trace(Frozen):
    """A value is None where it says nothing, such as one that differs between two replays in a row."""

    plugin: str
    parts: dict[str, Part | None]
    """The plugin's state once it is made, by the names of its attributes and globals, and its `OUTPUTS`."""
    named: dict[str, str | None]
    """The digests of the files and of the $VARIABLES that it names."""
    run: str = ""
    """If the outputs do not repeat, a text that no other run has. It keeps their results apart."""

    def changes(self, now: "Trace") -> list[str]:
        """Returns what differs in `now` by more than rounding, for a sentence that ends in "changed"."""
        named = [
            name
            for name in self.named | now.named
            if self.named.get(name, "") not in (None, now.named.get(name))
        ]
        parts = [
            f"{name} of {self.plugin}"
            for name in self.parts | now.parts
            if (part := self.parts.get(name, ("", ()))) and not is_close(part, now.parts.get(name))
        ]
        return named + parts

    def holds_for(self, now: "Trace") -> bool:
        return (self.plugin, bool(self.run)) == (now.plugin, bool(now.run)) and not self.changes(now)


def is_close(part: Part, other: Part | None) -> bool:
    return (
        other is not None
        and part[0] == other[0]
        and all(
            abs(one - two) <= ours[0]
            for ours, theirs in zip(part[1], other[1], strict=False)
            for one, two in zip(ours[1:], theirs[1:], strict=False)
        )
    )
