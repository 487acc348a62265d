import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError
from torch import nn

import robustbench_nas as rb
from robustbench_nas.core.errors import InputError
from robustbench_nas.training.choosing.threshold_stem import threshold_stem
from robustbench_nas.training.settings import TrainSettings
from tests.training.helpers import small_network, stop, trained


@given(channels=st.integers(1, 3), kernel=st.sampled_from([3, 5]), stride=st.integers(1, 2))
def test_the_filters_read_every_pixel_equally_often(channels, kernel, stride):
    conv = nn.Conv2d(channels, 24, kernel, stride, kernel // 2, bias=False)
    x = torch.rand(1, channels, 8, 8, requires_grad=True)
    with threshold_stem(nn.Sequential(conv, nn.BatchNorm2d(24))):
        conv(x).sum().backward()
    assert conv.weight.flatten(1).count_nonzero(1).tolist() == [1] * 24
    assert x.grad.unique().tolist() == [24 / channels / stride**2]


def test_each_pixel_gets_thresholds_that_differ():
    conv, norm = nn.Conv2d(1, 24, 3, 2, 1), nn.BatchNorm2d(24)
    with threshold_stem(nn.Sequential(conv, norm)):
        pairs = set(zip(conv.weight.flatten(1).argmax(1).tolist(), norm.bias.tolist(), strict=True))
    assert len(pairs) == 24


@pytest.mark.parametrize(
    "settings", [{"optimizer": "muon", "average": 0.9}, {"awp": 0.01, "weight_decay": 0.1}]
)
def test_a_resumed_training_keeps_the_kernel_and_moves_the_thresholds(tmp_path, settings):
    with threshold_stem(start := small_network()):
        pass
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path / "a", progress=stop, threshold_stem=True, **settings)
    resumed, _ = trained(tmp_path / "a", threshold_stem=True, **settings)
    whole, _ = trained(tmp_path / "b", threshold_stem=True, **settings)
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    assert torch.equal(resumed[0].weight, start[0].weight)
    assert not torch.equal(resumed[1].bias, start[1].bias)
    assert resumed[0].weight.requires_grad


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (lambda: rb.create_model("lenet", dataset="mnist"), "convolution and its batch norm"),
        (lambda: nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.BatchNorm2d(8)), "each of the 12 values"),
    ],
)
def test_a_network_without_such_a_stem_is_refused(model, cause):
    with pytest.raises(InputError, match=cause), threshold_stem(model()):
        pass


def test_it_cannot_overwrite_weights_to_fine_tune():
    with pytest.raises(ValidationError, match="start_from"):
        TrainSettings(threshold_stem=True, start_from="weights.pt")
