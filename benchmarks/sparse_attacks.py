"""The cascade in L0 and with a patch, beside a peer, on one thread. The L0 peer needs `pip install adv-lib`.

python -m benchmarks.sparse_attacks --data-dir DIR l0 10
python -m benchmarks.sparse_attacks --data-dir DIR patch 3
"""

import argparse
from itertools import product
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import robustbench_nas as rb
from benchmarks.cascade_speed import timed
from benchmarks.reference_models import reference_case

PATCH_STEPS, PATCH_STEP = 20, 0.125


def left_by_sigma_zero(model: nn.Module, x: Tensor, y: Tensor, pixels: int) -> int:
    """It minimises the number of changed values. An image is broken if those lie in few enough pixels."""
    from adv_lib.attacks import sigma_zero

    x_adv = sigma_zero(model, x, y)
    is_allowed = (x_adv != x).any(1).flatten(1).sum(1) <= pixels
    return int((~is_allowed | (model(x_adv).argmax(1) == y)).sum())


def left_by_plain_patches(model: nn.Module, x: Tensor, y: Tensor, side: int) -> int:
    """PGD at every second position, on the images that are left."""
    for top, left in product(*(range(0, size - side + 1, 2) for size in x.shape[2:])):
        mask = torch.zeros_like(x[:1])
        mask[..., top : top + side, left : left + side] = 1
        x_adv = x.lerp(torch.rand_like(x), mask)
        for _ in range(PATCH_STEPS):
            loss = functional.cross_entropy(model(x_adv.requires_grad_()), y)
            x_adv = (x_adv.detach() + PATCH_STEP * mask * torch.autograd.grad(loss, x_adv)[0].sign()).clamp(
                0, 1
            )
        survives = model(x_adv).argmax(1) == y
        x, y = x[survives], y[survives]
        if not len(x):
            break
    return len(x)


PEERS = {"l0": ("sigma-zero", left_by_sigma_zero), "patch": ("A plain script", left_by_plain_patches)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data-dir", type=Path, default=Path("~/.cache/rbnas").expanduser())
    parser.add_argument("norm", choices=PEERS)
    parser.add_argument("eps", type=int)
    parser.add_argument("--model", default="resnet20")
    parser.add_argument("--images", type=int, default=50)
    given = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model, x, y = reference_case(given.model, given.data_dir, given.images)
    ours = timed(
        "cascade", lambda: int(rb.evaluate(model, x, y, norm=given.norm, eps=given.eps).robust.sum())
    )
    # The peers are spared the images that are wrong already, and the gradients of the weights.
    correct, (name, peer) = model.requires_grad_(False)(x).argmax(1) == y, PEERS[given.norm]
    theirs = timed(name, lambda: peer(model, x[correct], y[correct], given.eps))
    print(f"cascade is {theirs[1] / ours[1]:.1f} times as fast in CPU time")


if __name__ == "__main__":
    main()
