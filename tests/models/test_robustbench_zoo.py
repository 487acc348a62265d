"""RobustBench's own classes are the truth here. torchattacks installs a copy of them."""

import http.server
import importlib
import json
import sys
import threading
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType, SimpleNamespace

import pytest
import torch
from torch import nn

import robustbench_nas as rb
from robustbench_nas.core.robustbench import entries
from robustbench_nas.models.cost import count_parameters
from robustbench_nas.models.zoo import robustbench
from robustbench_nas.models.zoo.robustbench_layouts import network
from tests.command import rbnas

SMALL = next(entry for entry in entries() if entry.name == "Ding2020MMA" and entry.norm == "linf")


@pytest.fixture
def theirs(monkeypatch):
    """The package cannot be imported as a whole, so its networks are imported under another name."""
    if not (spec := find_spec("robustbench")):
        pytest.skip("needs the files of the package robustbench")
    package = ModuleType("their_networks")
    package.__path__ = [str(Path(spec.origin).parent / "model_zoo/architectures")]
    monkeypatch.setitem(sys.modules, package.__name__, package)
    names = ("wide_resnet", "dm_wide_resnet", "resnet", "boosting_wide_resnet")
    return SimpleNamespace(
        **{
            key: value
            for name in names
            for key, value in vars(importlib.import_module(f"their_networks.{name}")).items()
            if key[0] != "_"
        }
    )


def with_random_norms(model):
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            for values in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
                values.data.add_(0.2 * torch.rand_like(values) - 0.1)
    return model.eval()


@pytest.mark.parametrize(
    ("layout", "normalised", "make"),
    [
        ("wrn-16-2", False, lambda t: t.WideResNet(16, 10, 2, sub_block1=True)),
        ("wrn-cosine-10-2", True, lambda t: t.BoostingWideResNet(10, 2)),
        ("dm-wrn-16-2", True, lambda t: t.DMWideResNet(10, 16, 2, t.Swish)),
        ("dm-preact-18", True, lambda t: t.DMPreActResNet(activation_fn=t.Swish)),
        ("preact-18", False, lambda t: t.PreActResNet(t.PreActBlock, [2] * 4)),
        ("preact-normed-18", False, lambda t: t.PreActResNet(t.PreActBlockV2, [2] * 4, bn_before_fc=True)),
        ("resnet-18", False, lambda t: t.ResNet18()),
        ("resnet-50", False, lambda t: t.ResNet(t.Bottleneck, [3, 4, 6, 3])),
    ],
)
@torch.no_grad()
def test_each_layout_gives_the_logits_of_robustbenchs_class(theirs, tmp_path, layout, normalised, make):
    original, x = with_random_norms(make(theirs)), torch.rand(2, 3, 32, 32)
    torch.save(
        {"state_dict": {f"module.{key}": value for key, value in original.state_dict().items()}},
        tmp_path / "w.pt",
    )
    entry = SMALL.model_copy(
        update={"layout": layout, "normalisation": "0.4914 0.4822 0.4465/0.2471 0.2435 0.2616" * normalised}
    )
    torch.testing.assert_close(
        robustbench.published_model(entry, tmp_path / "w.pt").eval()(x), original(x), rtol=1e-4, atol=1e-5
    )


def test_the_zoo_has_92_models_in_linf_and_each_layout_builds():
    loadable = [entry for entry in entries() if entry.layout]
    assert sum(entry.norm == "linf" for entry in loadable) == 92
    assert all(entry.drive_id for entry in loadable)
    with torch.device("meta"):
        sizes = {
            layout: count_parameters(network(layout, 10)) for layout in {entry.layout for entry in loadable}
        }
    assert round(sizes["dm-wrn-70-16"], -6) == 267_000_000


@pytest.fixture
def drive(tmp_path, monkeypatch):
    """A server on loopback that answers with `drive.content`."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.end_headers()
            self.wfile.write(server.content)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(torch.hub, "get_dir", lambda: str(tmp_path / "hub"))
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        monkeypatch.setattr(robustbench, "DOWNLOAD", f"http://127.0.0.1:{server.server_port}/{{}}")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_only_real_weights_are_cached_and_robustbenchs_own_folder_comes_first(drive):
    torch.save(weights := network(SMALL.layout, 10).state_dict(), "good.pt")
    for drive.content in (b"<!DOCTYPE html>Quota exceeded", Path("good.pt").read_bytes()[:1000]):
        with pytest.raises(rb.InputError, match="something else than its weights"):
            robustbench.published_model(SMALL, None)
        assert not [file for file in Path("hub").rglob("*") if file.is_file()]
    for drive.content in (Path("good.pt").read_bytes(), b""):
        torch.testing.assert_close(robustbench.published_model(SMALL, None).model.state_dict(), weights)
    Path("models/cifar10/Linf").mkdir(parents=True)
    Path("models/cifar10/Linf/Ding2020MMA.pt").write_text("<html>")
    with pytest.raises(rb.InputError, match=r"models/cifar10/Linf/Ding2020MMA.pt is a web page"):
        robustbench.published_model(SMALL, None)


@pytest.mark.slow
def test_weights_that_miss_the_published_accuracy_are_unreliable_and_get_no_place(drive, data_dir):
    torch.save(network(SMALL.layout, 10).state_dict(), "random.pt")
    words = ["--weights=random.pt", "--dataset=cifar10", "--limit=10", "--attack=fgsm", "--eps=8/255"]
    words += ["--json", "--data-dir", data_dir]
    found = json.loads(rbnas("evaluate", "robustbench:ding2020mma", *words).out)
    assert "published-accuracy" in found["unreliable"] and found["robustbench"] is None
    for name, more, hint in [
        ("Ding2020MMA", ["--norm", "l2"], "Ding2020MMA,norm=l2"),
        ("Wong2020Fast", [], "not those of Wong2020Fast"),
        ("Wong2020Fas", [], "Did you mean 'Wong2020Fast'"),
        ("Peng2023Robust", [], "lacks the network"),
        ("Ding2020MMA", ["--mean", "0.5"], "own normalisation"),
    ]:
        assert hint in rbnas("evaluate", f"robustbench:{name}", *words, *more).err
