import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.images import TensorImages
from robustbench_nas.data.splits import hold_out


def numbered(labels):
    return TensorImages(torch.arange(len(labels)).float().view(-1, 1, 1, 1), torch.tensor(labels))


def numbers(images):
    return images.pixels.flatten().tolist()


@given(st.lists(st.integers(0, 4), min_size=2, max_size=60), st.floats(0, 1), st.integers(0, 9))
def test_the_parts_are_disjoint_complete_and_stratified(labels, share, seed):
    count = round(share * (len(labels) - 1))
    rest, held = hold_out(numbered(labels), count, seed)
    assert len(held) == count
    assert sorted(numbers(rest) + numbers(held)) == list(range(len(labels)))
    assert held.labels.tolist() == [labels[int(number)] for number in numbers(held)]
    for label in set(labels):
        assert abs((held.labels == label).sum() - count * labels.count(label) / len(labels)) <= 2


def test_equal_classes_get_equal_shares_of_every_start():
    _, held = hold_out(numbered([0] * 30 + [1] * 30 + [2] * 30), 30, seed=0)
    assert held.labels[:6].bincount().tolist() == [2, 2, 2]


def test_the_seed_alone_decides():
    images = numbered([0, 1] * 20)
    first, again, other = (numbers(hold_out(images, 10, seed)[1]) for seed in (0, 0, 1))
    assert first == again != other


def test_holding_out_everything_is_refused():
    with pytest.raises(InputError, match="fewer"):
        hold_out(numbered([0, 1]), 2, seed=0)
