"""Sequential certificates beside Cohen's procedure, on the probabilities of a real model's answers.

Cohen's 100,000 copies of each image are costly. So each image's probabilities are estimated once, and both
procedures then draw their counts from those.
"""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.stats import beta, norm

import robustbench_nas as rb
from robustbench_nas.core.smoothing import LOOKS, Smoothing
from robustbench_nas.data.datasets import load_split, open_dataset, resolve_dataset

COHENS_COPIES, ALPHA, REPEATS = 100_000, 0.001, 20


def tallies_of(
    chances: Sequence[float], looks: Sequence[int], random: np.random.Generator
) -> Iterator[np.ndarray]:
    return iter(random.multinomial(np.diff([0, *looks]), chances).cumsum(0))


def by_cohen(chances: Sequence[float], label: int, random: np.random.Generator) -> float:
    """The radius, in sigmas, that CERTIFY of Cohen et al. (2019) gives for the right class."""
    guess = random.multinomial(100, chances).argmax()
    hits = random.binomial(COHENS_COPIES, chances[guess])
    return max(0.0, norm.ppf(beta.ppf(ALPHA, hits, COHENS_COPIES - hits + 1))) if guess == label else 0.0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--dataset", default="mnist")
    parser.add_argument("--sigma", type=float, default=0.5)
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--copies", type=int, default=2048)
    given = parser.parse_args()
    images = load_split(open_dataset(resolve_dataset(given.dataset), None), "test", given.images)
    model, random, cases = rb.load_model(given.model), np.random.default_rng(0), []
    torch.manual_seed(0)
    for x, label in zip(images.batch(torch.arange(len(images)), "cpu"), images.labels.tolist(), strict=True):
        with torch.no_grad():
            noisy = x + given.sigma * torch.randn(given.copies, *x.shape)
            logits = torch.cat([model(batch) for batch in noisy.split(128)])
        votes = logits.argmax(1).bincount(minlength=logits.shape[1]).numpy()
        # Draws from the posterior, so that the probabilities are not confined to a grid.
        cases += [(chances, label) for chances in random.dirichlet(votes + 0.5 / len(votes), REPEATS)]
    radii = np.array([by_cohen(chances, label, random) for chances, label in cases])
    for radius in (1, 2, 3):
        certificate = Smoothing(sigma=1).certificate
        ours = [certificate(tallies_of(chances, LOOKS, random), label, radius) for chances, label in cases]
        proved, copies = np.mean([(one.proved, one.copies) for one in ours], 0)
        print(
            f"{radius} sigma: Cohen {(radii > radius).mean():.2%}, rbnas {proved:.2%} with {copies:,.0f} "
            f"copies, {COHENS_COPIES / copies:.0f} times fewer"
        )


if __name__ == "__main__":
    main()
