"""The figures of the built-in measurements. They need no torch, since migrations make them too."""

from collections.abc import Mapping, Sequence
from statistics import fmean

import numpy as np

from robustbench_nas.core.results import Measured, ResultWarning
from robustbench_nas.core.text import counted

_FOR_VALIDATION = ("gaussian_blur", "saturate", "spatter", "speckle_noise")


def of_distances(distances: np.ndarray, norm: str, warnings: Sequence[ResultWarning]) -> Measured:
    sets = {"Median distance": distances, "Median of correct images": distances[distances > 0]}
    medians = {title: float(np.median(values)) for title, values in sets.items() if len(values)}
    return Measured(
        title="The smallest perturbations found",
        scope=f"{norm}, {counted(len(distances), 'test image')}",
        figures={"": {title: median for title, median in medians.items() if np.isfinite(median)}},
        unit="distance",
        notes=(
            "Each was checked on the model, so unless that is random no true distance is larger.",
            "An image that is misclassified when clean has the distance 0.",
        ),
        warnings=tuple(warnings),
    )


def of_corruptions(
    accuracy: Mapping[str, Sequence[float]], images: int, warnings: Sequence[ResultWarning]
) -> Measured:
    """`accuracy` has each kind's, from the mildest severity up."""
    averaged = [kind for kind in accuracy if kind not in _FOR_VALIDATION] or list(accuracy)
    lines = {kind if kind in averaged else f"{kind} (extra)": accuracy[kind] for kind in accuracy}
    lines[f"Mean of {counted(len(averaged), 'kind')}"] = np.mean(
        [accuracy[kind] for kind in averaged], 0
    ).tolist()
    return Measured(
        title="Accuracy under common corruptions",
        scope=f"{counted(images, 'image')} at each severity",
        figures={
            name: {str(level): fraction for level, fraction in enumerate(fractions, 1)}
            | {"Mean": fmean(fractions)}
            for name, fractions in lines.items()
        },
        unit="percent",
        tested="Corruption",
        notes=(
            "Accuracy in percent, at each severity. No attack is involved.",
            "The benchmark's mean is over 15 kinds. Those marked (extra) are for validation alone.",
        ),
        warnings=tuple(warnings),
    )
