import numpy as np
import pytest
import torch
from torch import nn
from torchvision.transforms import Normalize

from robustbench_nas.core.errors import InputError
from robustbench_nas.models.normalize import Normalized


@pytest.mark.parametrize("container", [tuple, np.array, torch.tensor])
def test_it_equals_torchvision(container):
    x, mean, std = torch.rand(2, 3, 4, 5), [0.5, 0.4, 0.3], [0.2, 0.3, 0.4]
    assert torch.equal(Normalized(nn.Identity(), container(mean), container(std))(x), Normalize(mean, std)(x))


@pytest.mark.parametrize(
    ("mean", "std", "message"),
    [
        (0.5, 0, "above 0"),
        ([125.3, 123.0, 113.9], 1, "divide it by 255"),
        ([0.5] * 3, [0.5] * 2, "3 values but std has 2"),
        (float("nan"), 1, "must be a number"),
        ("0.5,0.5", 1, "must be a number"),
        ([], 1, "must be a number"),
    ],
)
def test_bad_values_get_their_hint(mean, std, message):
    with pytest.raises(InputError, match=message):
        Normalized(nn.Identity(), mean, std)
