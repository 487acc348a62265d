"""What a network must know of its data."""

from robustbench_nas.core.values import Count, Frozen


class DataInfo(Frozen):
    name: str
    channels: Count
    height: Count
    width: Count
    classes: Count
    mean: tuple[float, ...]
    std: tuple[float, ...]
