import numpy as np
import pytest
import torch

from robustbench_nas.core.errors import InputError
from robustbench_nas.data.datasets import open_dataset, resolve_dataset

X = np.random.default_rng(0).integers(256, size=(6, 3, 8, 5), dtype=np.uint8)
Y = np.array([0, 1, 2, 0, 1, 2])


@pytest.fixture
def saved(tmp_path):
    def save(options="", **arrays):
        np.savez(tmp_path / "mine.npz", **arrays)
        return open_dataset(resolve_dataset(f"mine.npz{options}", tmp_path), None)

    return save


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"x": X, "y": Y}, X),
        ({"X": X / 255, "y": Y.astype(float)}, X),
        ({"images": X.transpose(0, 2, 3, 1), "labels": Y}, X),
        ({"test_images": X[:, 0], "test_labels": Y[:, None]}, X[:, :1]),
    ],
)
def test_the_usual_layouts(saved, arrays, expected):
    dataset = saved(**arrays)
    images = dataset.load("test")
    torch.testing.assert_close(images.batch(torch.arange(6), "cpu"), torch.from_numpy(expected) / 255)
    assert (images.labels.tolist(), dataset.info.classes, dataset.info.name) == (Y.tolist(), 3, "mine.npz")
    with pytest.raises(InputError, match="x_train and y_train"):
        dataset.load("train")


def test_the_normalisation_comes_from_the_training_images(saved):
    info = saved(x_train=X // 2, y_train=Y, x_test=X, y_test=Y).info
    assert info.mean == pytest.approx((X // 2).mean((0, 2, 3)) / 255, abs=1e-3)


def test_grouped_classes_take_turns_and_the_user_is_told(saved, caplog):
    images = saved(x=X, y=np.sort(Y)).load("test")
    assert images.labels.tolist() == [0, 1, 2, 0, 1, 2]
    assert np.array_equal(images.pixels, X[[0, 2, 4, 1, 3, 5]])
    assert "grouped by class" in caplog.text


def test_missing_classes_can_be_declared(saved):
    assert saved(":classes=10", x=X[:1], y=Y[:1]).info.classes == 10


@pytest.mark.parametrize(
    ("options", "arrays", "message"),
    [
        ("", {"arr_0": X, "arr_1": Y}, "holds arr_0, arr_1"),
        ("", {"x": X * 1.0, "y": Y}, "mine.npz.*divide by 255"),
        ("", {"x": X, "y": Y.astype(object)}, "arrays of numbers"),
        ("", {"x": X, "y": Y * 0}, "classes=10"),
        ("", {"x": X, "y": Y * 10**9}, "100,000"),
        (":classes=2", {"x": X, "y": Y}, "has 3 classes"),
        (":clases=2", {"x": X, "y": Y}, "Did you mean 'classes'"),
    ],
)
def test_bad_archives_get_their_cure(saved, options, arrays, message):
    with pytest.raises(InputError, match=message):
        saved(options, **arrays)


@pytest.mark.parametrize("keep", [0, 3, 500])
def test_a_file_cut_short(tmp_path, keep):
    path = tmp_path / "cut.npz"
    np.savez_compressed(path, x=X, y=Y)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match="Cannot read"):
        open_dataset(resolve_dataset(str(path)), None)
