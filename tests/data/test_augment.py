from itertools import product

import torch
from torch.nn import functional as F

from robustbench_nas.data.augment import Augmentation

X = 0.1 + torch.rand(200, 2, 5, 7, generator=torch.Generator().manual_seed(0))


def augmented(*, pad=0, flip=False, cutout=0, seed=0):
    augmentation = Augmentation(pad=pad, flip=flip, cutout=cutout)
    return augmentation.apply(X, augmentation.draw(200, 5, 7, torch.Generator().manual_seed(seed)))


def equal_images(one, other):
    return (one == other).flatten(1).all(1)


def test_with_everything_off_nothing_changes():
    assert torch.equal(augmented(), X)


def test_each_image_is_one_crop_of_itself_and_every_crop_occurs():
    padded, cropped = F.pad(X, [1] * 4), augmented(pad=1)
    matches = torch.stack(
        [equal_images(cropped, padded[..., i : i + 5, j : j + 7]) for i, j in product(range(3), repeat=2)]
    )
    assert (matches.sum(0) == 1).all()
    assert matches.any(1).all()


def test_about_half_are_mirrored():
    output = augmented(flip=True)
    mirrored = equal_images(output, X.flip(3))
    assert (mirrored ^ equal_images(output, X)).all()
    assert 75 < mirrored.sum() < 125


def test_cutout_blanks_one_square_that_may_overhang():
    output = augmented(cutout=3)
    blank = output == 0
    heights, widths = blank[:, 0].any(2).sum(1), blank[:, 0].any(1).sum(1)
    assert set(heights.tolist()) == set(widths.tolist()) == {2, 3}
    assert torch.equal(blank.sum((1, 2, 3)), 2 * heights * widths)
    assert torch.equal(output[~blank], X[~blank])


def test_only_the_generator_decides():
    before, state = X.clone(), torch.get_rng_state()
    first, again, other = (augmented(pad=2, flip=True, cutout=2, seed=seed) for seed in (0, 0, 1))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)
    assert torch.equal(X, before)
    assert torch.equal(torch.get_rng_state(), state)
