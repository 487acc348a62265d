import gc
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import settings

from robustbench_nas.data.traits import data_traits
from robustbench_nas.planning.resolving import inputs
from robustbench_nas.plugins.registry import available
from robustbench_nas.reporting.plots import gallery

DRAW_PLOTS = gallery.draw_plots

settings.register_profile("quick", max_examples=25, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)


def pytest_collection_finish():
    """The modules' objects last, and each search of them for cycles would take a third of a second."""
    gc.freeze()


def pytest_runtest_setup(item):
    gallery.draw_plots = DRAW_PLOTS if item.get_closest_marker("figures") else lambda *_: []
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


def pytest_runtest_call():
    """No test's random numbers depend on which tests ran before it."""
    torch.default_generator.manual_seed(0)


@pytest.fixture(autouse=True)
def no_torch_mode_is_left_on():
    """A stray mode changes later tests, so the test that left it must be the one to fail."""
    yield
    assert not [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]


@pytest.fixture(scope="session", autouse=True)
def equal_images_are_examined_once():
    """Hundreds of plans would find the same traits of the same digits."""
    found = {}

    def remembered(images):
        if (key := images.fingerprint()) not in found:
            found[key] = data_traits(images)
        return found[key]

    with mock.patch.object(inputs, "data_traits", remembered):
        yield


@pytest.fixture(scope="session")
def data_dir():
    """The folder of real datasets and published checkpoints."""
    folder = os.environ.get("RBNAS_DATA_DIR")
    if not folder:
        pytest.skip("set RBNAS_DATA_DIR to run tests on real data")
    return Path(folder).resolve()


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """`install_plugin("my_plugin", source, ops={"name": "function"})` makes a package's plugins visible."""

    def install(module, source, **groups):
        site = tmp_path / f"site-{module}"
        metadata = site / f"{module}-1.0.dist-info"
        metadata.mkdir(parents=True)
        (site / f"{module}.py").write_text(source)
        (metadata / "METADATA").write_text(f"Name: {module}\nVersion: 1.0\n")
        (metadata / "entry_points.txt").write_text(
            "".join(
                f"[rbnas.{kind}]\n"
                + "".join(f"{name} = {module}:{target}\n" for name, target in names.items())
                for kind, names in groups.items()
            )
        )
        monkeypatch.syspath_prepend(site)
        available.cache_clear()

    yield install
    available.cache_clear()
