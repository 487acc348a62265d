"""A smoothed model's certified accuracy, and sequential certificates beside Cohen's procedure.

Cohen's 100,000 copies of each image are costly. So for the comparison each image's probabilities are
estimated once, and both procedures then draw their counts from those.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from scipy.stats import beta, norm
from torch import Tensor, nn

import robustbench_nas as rb
from robustbench_nas.core.smoothing import LOOKS, Smoothing
from robustbench_nas.data.datasets import load_split, open_dataset, resolve_dataset

COHENS_COPIES, ALPHA = 100_000, 0.001
ESTIMATING_COPIES, REPEATS = 1024, 20


def tallies_of(
    chances: Sequence[float], looks: Sequence[int], random: np.random.Generator
) -> Iterator[np.ndarray]:
    return iter(random.multinomial(np.diff([0, *looks]), chances).cumsum(0))


def by_cohen(chances: Sequence[float], label: int, random: np.random.Generator) -> float:
    """The radius, in sigmas, that CERTIFY of Cohen et al. (2019) gives for the right class."""
    guess = random.multinomial(100, chances).argmax()
    hits = random.binomial(COHENS_COPIES, chances[guess])
    return max(0.0, norm.ppf(beta.ppf(ALPHA, hits, COHENS_COPIES - hits + 1))) if guess == label else 0.0


@torch.no_grad()
def compare(model: nn.Module, images: Tensor, labels: Tensor, sigma: float) -> None:
    random, cases, certificate = np.random.default_rng(0), [], Smoothing(sigma=1).certificate
    torch.manual_seed(0)
    for x, label in zip(images, labels.tolist(), strict=True):
        noisy = x + sigma * torch.randn(ESTIMATING_COPIES, *x.shape)
        logits = torch.cat([model(batch) for batch in noisy.split(128)])
        votes = logits.argmax(1).bincount(minlength=logits.shape[1]).numpy()
        # Draws from the posterior, so that the probabilities are not confined to a grid.
        cases += [(chances, label) for chances in random.dirichlet(votes + 0.5 / len(votes), REPEATS)]
    radii = np.array([by_cohen(chances, label, random) for chances, label in cases])
    for radius in (1, 2):
        ours = [certificate(tallies_of(chances, LOOKS, random), label, radius) for chances, label in cases]
        proved, copies = np.mean([(one.proved, one.copies) for one in ours], 0)
        cohen = (radii > radius).mean()
        print(f"{radius} sigma: Cohen {cohen:.2%}, rbnas {proved:.2%} with {copies:,.0f} copies")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--dataset", default="mnist")
    parser.add_argument("--sigma", type=float, default=0.5)
    parser.add_argument("--radii", type=float, nargs="+", default=[1.0, 1.5])
    parser.add_argument("--every", type=int, default=10, help="Take one test image in so many.")
    given = parser.parse_args()
    test = load_split(open_dataset(resolve_dataset(given.dataset), None), "test", None)
    rows = torch.arange(0, len(test), given.every)
    model, images, labels, calls = rb.load_model(given.model), test.batch(rows, "cpu"), test.labels[rows], []
    compare(model, images, labels, given.sigma)
    model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    for radius in given.radii:
        calls.clear()
        start = time.process_time()
        proved = rb.certify(model, images, labels, norm="l2", eps=radius, sigma=given.sigma).double().mean()
        seconds = time.process_time() - start
        print(f"Radius {radius}: {proved:.1%} with {sum(calls) / len(rows):,.0f} copies, in {seconds:.0f} s")


if __name__ == "__main__":
    main()
