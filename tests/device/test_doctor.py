import json
import subprocess
import sys

import pytest

from robustbench_nas.plugins.registry import available
from tests.command import rbnas
from tests.device.faults import padded_pooling, rounding, tf32, wrong_kernel
from tests.device.simulated import simulated


def failures(result):
    return {check["name"] for check in json.loads(result.out)["checks"] if check["state"] != "ok"}


@pytest.fixture
def two_ops(monkeypatch):
    monkeypatch.setattr("robustbench_nas.testing.device.available", lambda _: ["avg3", "max3"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "failing"), [("max_pool2d_with_indices_backward", "max3"), ("_fused_sgd_", "fused")]
)
def test_it_fails_on_just_what_is_wrong(two_ops, kernel, failing):
    def doubles_the_step(name, args, result):
        if name == kernel == "_fused_sgd_":
            for weight, gradient in zip(*args[:2], strict=True):
                weight.sub_(0.01 * gradient)

    with simulated(faults=[wrong_kernel(kernel), doubles_the_step]):
        result = rbnas("doctor", "--json")
    assert (result.code, failures(result)) == (1, {failing})


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_every_op_and_switch_passes_on_a_device_with_the_known_faults(kind, tmp_path):
    (tmp_path / "MNIST").mkdir()
    with simulated(kind, faults=[padded_pooling, rounding(), tf32()]):
        result = rbnas("doctor", "--device", kind, "--data-dir", tmp_path)
    assert result.code == 0, result.out
    assert all(f"op {name} " in result.out for name in available("ops"))
    assert f"{tmp_path} holds MNIST" in result.out


@pytest.mark.cuda
def test_a_real_gpu_passes():
    assert failures(rbnas("doctor", "--device", "cuda", "--json")) == set()


def test_output_survives_a_code_page_that_lacks_its_characters(monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "cp1252")
    script = "from robustbench_nas.cli import main; main.app = lambda **_: print('ε 4–7'); main.main()"
    assert subprocess.check_output([sys.executable, "-c", script]).decode("cp1252") == "\\u03b5 4–7\n"
