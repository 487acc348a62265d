"""PGD-7 training as one would write it with DistributedDataParallel. data_parallel.py runs it."""

import os
import sys

import torch
from torch import distributed
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

from benchmarks.reference_models import resnet20
from robustbench_nas.data.datasets import open_dataset, resolve_dataset

EPS, STEPS, BATCH = 8 / 255, 7, 128


def main(images: str, kind: str) -> None:
    distributed.init_process_group("nccl" if kind == "cuda" else "gloo")
    rank, size = distributed.get_rank(), distributed.get_world_size()
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if kind == "cuda" else kind)
    data, network = open_dataset(resolve_dataset("cifar10"), None).load("train"), resnet20().to(device)
    model = DistributedDataParallel(network)
    optimizer = torch.optim.SGD(model.parameters(), 0.05, 0.9, weight_decay=5e-4)
    for rows in torch.arange(int(images)).split(BATCH):
        x, y = data.batch(rows[rank::size], device), data.labels[rows[rank::size]].to(device)
        x_adv = (x + EPS * (2 * torch.rand_like(x) - 1)).clamp(0, 1)
        for _ in range(STEPS):  # The attack goes around the wrapper, and so exchanges nothing.
            (gradient,) = torch.autograd.grad(cross_entropy(network(x_adv.requires_grad_()), y), x_adv)
            x_adv = (x_adv.detach() + EPS / 4 * gradient.sign()).clamp(x - EPS, x + EPS).clamp(0, 1)
        optimizer.zero_grad()
        (loss := cross_entropy(model(x_adv), y)).backward()
        optimizer.step()
    assert loss.isfinite()
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
