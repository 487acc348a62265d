"""The contract of a scorer."""

from functools import partial

import torch
from torch import nn

from robustbench_nas.core.threat import ThreatModel
from robustbench_nas.runtime.seeding import seeded_globals
from robustbench_nas.searching.scorers.protocol import checked_score
from robustbench_nas.testing.faults import Cases, Factory, generator_for, require


def cases(factory: Factory) -> Cases:
    for images in (16, 2):
        yield f"{images} images", partial(_scores, factory, images)


def _scores(factory: Factory, images: int) -> None:
    if not callable(factory()):
        return  # It only has settings, which the search itself carries out.
    require(
        _score(factory, images) == _score(factory, images),
        "the same network and seed gave another score; draw only from the generator or from torch",
    )


def _score(factory: Factory, images: int) -> float:
    with seeded_globals(0):
        layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Linear(4 * 6 * 5, 10)
        x, y = torch.rand(images, 3, 8, 7), torch.arange(images) % 10
        score = factory()(nn.Sequential(*layers), x, y, ThreatModel.parse(0.1), generator_for(x))
    return checked_score(score, "")
