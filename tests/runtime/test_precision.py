import pytest
import torch
from torch import backends

from robustbench_nas.runtime.precision import full_precision

CPU = torch.device("cpu")
OLD = (
    lambda: backends.cudnn.allow_tf32,
    lambda: backends.cuda.matmul.allow_tf32,
    torch.get_float32_matmul_precision,
)


def new_switches():
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    return [
        s.fp32_precision for s in (cudnn.conv, cudnn.rnn, backends.cuda.matmul, mkldnn.conv, mkldnn.matmul)
    ]


def old_switches():
    def read(switch):
        try:
            return switch()
        except RuntimeError:
            return "refused"

    return list(map(read, OLD))


@pytest.mark.parametrize(
    "setting",
    [
        lambda: None,
        lambda: setattr(backends.cudnn, "allow_tf32", False),
        lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
        lambda: torch.set_float32_matmul_precision("medium"),
        lambda: setattr(backends, "fp32_precision", "tf32"),
        lambda: setattr(backends, "fp32_precision", "ieee"),
        lambda: setattr(backends.cudnn.conv, "fp32_precision", "ieee"),
        lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    ],
)
def test_old_and_new_switches_agree_inside_and_come_back(setting):
    try:
        setting()
        before = old_switches(), new_switches()
        with full_precision(CPU):
            for _ in range(2):
                assert (old_switches(), set(new_switches())) == ([False, False, "highest"], {"ieee"})
                with backends.cudnn.flags(enabled=False):
                    pass
        assert (old_switches(), new_switches()) == before
    finally:
        torch.set_float32_matmul_precision("highest")
        backends.cudnn.allow_tf32 = True
        for switch in (backends, backends.cuda.matmul, backends.mkldnn.matmul):
            switch.fp32_precision = "none"
