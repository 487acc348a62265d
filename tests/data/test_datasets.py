import pytest
import torch

from robustbench_nas.core.data_info import DataInfo
from robustbench_nas.core.errors import InputError, PluginError
from robustbench_nas.data.datasets import open_dataset, resolve_dataset
from tests.models.helpers import register


class Noise:
    info = DataInfo(name="noise", channels=1, height=4, width=4, classes=2, mean=(0.5,), std=(0.3,))

    def __init__(self, data_dir, *, side: int = 4, label: int = 1):
        self.side, self.label = side, label

    def load(self, split):
        return torch.rand(3, 1, self.side, self.side), [0, 0, self.label]


def nothing(data_dir):
    return None


def test_digits_are_split_once_and_for_all():
    digits = open_dataset(resolve_dataset("digits"), None)
    train, test = digits.load("train"), digits.load("test")
    assert (len(train), len(test)) == (1400, 397)
    assert set(test.labels.bincount().tolist()) <= {38, 39, 40, 41}
    assert test.fingerprint() == "49b1d3c79d156840"
    x = train.batch(torch.arange(len(train)), "cpu")
    assert x.max() == 1
    assert (x.mean(), x.std()) == pytest.approx((*digits.info.mean, *digits.info.std), abs=0.002)


def test_a_plugin_may_return_a_pair_and_is_read_once(monkeypatch, tmp_path):
    register(monkeypatch, "datasets", "noise", Noise)
    first, second = (open_dataset(resolve_dataset("noise"), tmp_path).load("test") for _ in range(2))
    assert first is second
    assert first.labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize(("option", "message"), [("side=5", r"\(1, 5, 5\)"), ("label=2", "only 2 classes")])
def test_a_plugin_is_held_to_its_info(monkeypatch, tmp_path, option, message):
    register(monkeypatch, "datasets", "noise", Noise)
    with pytest.raises(InputError, match=f"noise.*{message}"):
        open_dataset(resolve_dataset(f"noise:{option}"), tmp_path).load("test")


def test_a_plugin_without_info_is_named(monkeypatch, tmp_path):
    register(monkeypatch, "datasets", "nothing", nothing)
    with pytest.raises(PluginError, match="'nothing'"):
        open_dataset(resolve_dataset("nothing"), tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mnsit", "Did you mean 'mnist'"),
        ("gone/photos", "there is no .*gone/photos"),
        ("", "Unknown dataset"),
        ("x" * 5000, "cannot be a path"),
        ("folder", "by its path"),
        (3, "string"),
    ],
)
def test_a_wrong_name_gets_its_hint(text, message):
    with pytest.raises(InputError, match=message):
        resolve_dataset(text)


def test_a_path_is_relative_to_the_base_and_may_carry_options(tmp_path):
    (tmp_path / "lr=0.1").mkdir()
    component = resolve_dataset("lr=0.1/:size=8", tmp_path)
    assert (component.path, component.options["size"]) == (str(tmp_path / "lr=0.1"), 8)
