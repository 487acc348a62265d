"""A plugin with all its options settled."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, Field

from robustbench_nas.core.values import Frozen


class UsedFile(Frozen):
    """Code or data of the user's that a plugin depends on."""

    name: str
    digest: str
    path: str | None = None
    """Where it is, if it must stay as it is while a run goes on. Stage keys leave the path out."""


class Component(Frozen):
    name: str
    options: dict[str, Any] = {}  # noqa: RUF012 - pydantic copies defaults
    version: str = "1"
    """Changes when the same options could give other numbers. For a user's file or object, a hash of it."""
    path: str | None = None
    """Where a user's file, folder or object is. Stage keys leave it out."""
    uses: tuple[UsedFile, ...] = Field((), exclude_if=lambda uses: not uses, repr=False)
    """The other files that its results depend on, such as the code that it imports."""

    @property
    def is_users(self) -> bool:
        """Whether it comes from a file, an object or another package."""
        return bool(self.path or self.uses)

    def without_paths(self) -> Self:
        """The same plugin, with nothing that points at code or at one machine."""
        uses = tuple(used.model_copy(update={"path": None}) for used in self.uses)
        return self.model_copy(update={"path": None, "uses": uses})


StoredComponent = Annotated[Component, AfterValidator(Component.without_paths)]
"""A plugin as a model file names it. Such a file may come from anyone, so it cannot point at code to run."""
