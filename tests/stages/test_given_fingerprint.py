import pytest
import torch

from robustbench_nas.data.built_in.digits import Digits
from robustbench_nas.stages.inputs import open_given
from robustbench_nas.stages.specs import GivenModel

SOURCE = """
import torch
from torch import nn

def make():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Flatten(), nn.Linear(64, 10)))
"""


@pytest.mark.filterwarnings("ignore")
def test_the_fingerprint_follows_the_chosen_set_of_quantised_weights(tmp_path):
    (tmp_path / "net.py").write_text(SOURCE)
    exec(SOURCE, scope := {})
    torch.save({key: scope["make"]().state_dict() for key in "ab"}, tmp_path / "w.pt")
    first, again, second = (
        open_given(
            GivenModel(
                name=f"{tmp_path}/net.py:make", weights=f"{tmp_path}/w.pt:{key}", mean=None, std=None, size={}
            ),
            Digits,
        )[1]
        for key in "aab"
    )
    assert first == again != second
