"""Rotations and shifts (Engstrom et al. 2019), as a threat of your own.

rbnas evaluate MODEL --dataset mnist --norm spatial.py:Spatial --eps 30
"""

from itertools import product

import torch
from torch.nn import functional

import robustbench_nas as rb


class Spatial(rb.Threat):
    """An image turns by up to eps degrees, in one of 11 angles, and may move by `shift` pixels either way."""

    samples = 1000  # Each of the 99 poses is then all but sure to be tried.

    def __init__(self, *, shift: int = 3):
        shifts = (-shift, 0, shift)
        self.poses = torch.tensor(list(product(torch.linspace(-1, 1, 11).tolist(), shifts, shifts)))

    def sample(self, x, eps, generator):
        chosen = (generator.uniform() * len(self.poses)).long()
        return posed(x, self.poses.to(x)[chosen], eps)

    def project(self, x_adv, x, eps):
        nearest = x
        for pose in self.poses.to(x):
            moved = posed(x, pose.expand(len(x), 3), eps)
            is_nearer = distance(moved, x_adv) < distance(nearest, x_adv)
            nearest = torch.where(is_nearer, moved, nearest)
        return nearest


def posed(x, poses, eps):
    height, width = x.shape[2:]
    turn, down, across = poses.unbind(1)
    cos, sin = (turn * eps).deg2rad().cos(), (turn * eps).deg2rad().sin()
    rows = [cos, -sin * height / width, 2 * across / width, sin * width / height, cos, 2 * down / height]
    grid = functional.affine_grid(torch.stack(rows, 1).view(-1, 2, 3), x.shape, align_corners=False)
    return functional.grid_sample(x, grid, align_corners=False).clamp(0, 1)


def distance(first, second):
    return (first - second).square().sum((1, 2, 3), keepdim=True)
