"""What a network must know of its data."""

from pydantic import Field

from robustbench_nas.core.values import Count, Frozen


class DataInfo(Frozen):
    """The shape, classes and normalisation of a dataset. A model factory is handed one.

    >>> info = rb.DataInfo(name="mine", channels=1, height=8, width=8, classes=2, mean=[0.5], std=[0.3])
    >>> info.channels * info.height * info.width
    64
    """

    name: str
    channels: Count
    height: Count
    width: Count
    classes: Count
    mean: tuple[float, ...]
    std: tuple[float, ...]
    class_names: tuple[str, ...] | None = Field(None, exclude_if=lambda names: not names, repr=False)
    """In the order of the labels, if the data has names for them."""
