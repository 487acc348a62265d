import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.utils.data import TensorDataset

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
        ({"arr_0": X, "arr_1": Y}, X),
        ({"image": X, "label": Y, "index": np.arange(6), "names": Y.astype(object)}, X),
        ({"x": np.insert(X, 3, 255, 1).transpose(0, 2, 3, 1), "y": Y}, X),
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
        ("", {"clean": X, "attacked": X, "y": Y}, "holds clean, attacked, y.*clean with y; attacked with y"),
        ("", {"data": X, "truth": Y, "guess": Y}, "data with truth; data with guess"),
        ("", {"x": np.insert(X, 3, 0, 1).transpose(0, 2, 3, 1), "y": Y}, "transparent.*:background=white"),
        (":first_label=1", {"x": X, "y": Y}, "label 0, below"),
        (":bits=4", {"x": X, "y": Y}, ":bits=8"),
        ("", {"x": X * 1.0, "y": Y}, "mine.npz.*divide by 255"),
        ("", {"x": X, "y": Y.astype(object)}, "arrays of numbers"),
        ("", {"x": X, "y": Y * 0}, "classes=10"),
        ("", {"x": X, "y": Y * 10**9}, "100,000"),
        (":classes=2", {"x": X, "y": Y}, "has 3 classes"),
        (":clases=2", {"x": X, "y": Y}, "Did you mean 'classes'"),
    ],
)
def test_bad_archives_get_their_hint(saved, options, arrays, message):
    with pytest.raises(InputError, match=message):
        saved(options, **arrays)


@pytest.mark.parametrize("keep", [0, 3, 500])
def test_a_file_cut_short(tmp_path, keep):
    path = tmp_path / "cut.npz"
    np.savez_compressed(path, x=X, y=Y)
    path.write_bytes(path.read_bytes()[:keep])
    with pytest.raises(InputError, match="Cannot read"):
        open_dataset(resolve_dataset(str(path)), None)


def opened(text):
    return open_dataset(resolve_dataset(str(text)), None)


def assert_holds(dataset, split, x, y):
    images = dataset.load(split)
    torch.testing.assert_close(images.batch(torch.arange(len(y)), "cpu"), torch.from_numpy(x) / 255)
    assert images.labels.tolist() == y.tolist()


@pytest.mark.parametrize(("images", "labels"), [("fog", "labels"), ("x_test", "y_test")])
def test_an_npy_finds_its_labels_beside_it(tmp_path, images, labels):
    (tmp_path / "store").mkdir()
    np.save(tmp_path / "store" / "blob.npy", X.transpose(0, 2, 3, 1))
    (path := tmp_path / f"{images}.npy").symlink_to(tmp_path / "store" / "blob.npy")
    np.save(tmp_path / "snow.npy", X)
    np.save(tmp_path / "y_train.npy", Y[:4])
    with pytest.raises(InputError, match="label_file=FILE"):
        opened(path)
    np.save(tmp_path / f"{labels}.npy", Y)
    assert_holds(opened(path), "test", X, Y)


def test_several_files_that_could_be_the_labels_are_listed(tmp_path):
    for name, array in {"adv_images": X, "adv_labels": Y, "labels": Y[::-1]}.items():
        np.save(tmp_path / f"{name}.npy", array)
    with pytest.raises(InputError, match=r"label_file=FILE.*adv_labels\.npy, labels\.npy"):
        opened(tmp_path / "adv_images.npy")
    assert_holds(opened(tmp_path / "adv_images.npy:label_file=adv_labels.npy"), "test", X, Y)


def test_a_folder_of_arrays_has_both_splits(tmp_path):
    for name, array in {
        "train_data": X,
        "train_targets": Y,
        "val_data": X // 2,
        "val_targets": 2 - Y,
    }.items():
        np.save(tmp_path / f"{name}.npy", array)
    assert_holds(opened(tmp_path), "train", X, Y)
    assert_holds(opened(tmp_path), "test", X // 2, 2 - Y)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: (x, y),
        lambda x, y: [y, x / 255],
        lambda x, y: {"data": X, "targets": y.tolist(), "classes": ["a", "b", "c"]},
        lambda x, y: {"train": (x // 2, 2 - y), "test": (x, y)},
        lambda x, y: list(zip(x, y.tolist(), strict=True)),
        TensorDataset,
    ],
)
def test_files_of_torch_save(tmp_path, form):
    torch.save(form(torch.from_numpy(X), torch.from_numpy(Y)), tmp_path / "data.pt")
    assert_holds(opened(tmp_path / "data.pt"), "test", X, Y)


def test_a_safetensors_file(tmp_path):
    save_file({"images": torch.from_numpy(X), "labels": torch.from_numpy(Y)}, tmp_path / "data")
    assert_holds(opened(tmp_path / "data"), "test", X, Y)


def test_labels_from_one(saved):
    assert "first_label=1" in (dataset := saved(x=X, y=Y + 1)).reading.hint(3, dataset.info)
    assert_holds(saved(":classes=3:first_label=1", x=X, y=Y + 1), "test", X, Y)


@pytest.mark.parametrize(("options", "white", "codes"), [("", 4095, ["bit-depth"]), (":bits=14", 16383, [])])
def test_twelve_bits_in_sixteen(saved, options, white, codes):
    dataset = saved(options, x=X.astype(np.uint16) * 16, y=Y)
    torch.testing.assert_close(dataset.load("test").pixels, torch.from_numpy(X) * 16.0 / white)
    assert [warning.code for warning in dataset.reading.warnings] == codes


def test_images_that_were_scaled_twice_get_a_warning(saved):
    assert [warning.code for warning in saved(x=X / 255 / 255, y=Y).reading.warnings] == ["dark-images"]
