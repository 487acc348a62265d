import errno
import gzip
import hashlib
import io
import os
import pickle
import socket
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import torch
from PIL import Image
from scipy.io import savemat
from torchvision import datasets

from robustbench_nas.core.errors import DiskFullError, InputError
from robustbench_nas.data.built_in import tiny_imagenet
from robustbench_nas.data.built_in.downloads import CIFAR10, CIFAR100, MNIST, SVHN, FashionMNIST

PIXELS = np.random.default_rng(0).integers(256, size=(2, 3 * 32 * 32), dtype=np.uint8)
IMAGES, LABELS = "t10k-images-idx3-ubyte.gz", "t10k-labels-idx1-ubyte.gz"
FILES = {
    IMAGES: gzip.compress(bytes(16) + PIXELS[:, :784].tobytes()),
    LABELS: gzip.compress(bytes(8) + bytes([7, 2])),
}


def md5(content):
    return hashlib.md5(content).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        _, kind, name = self.path.split("/")
        if kind == "gone":
            return self.send_error(404)
        content = b"<html>Sign in</html>" if kind == "html" else self.server.files[name]
        self.send_response(200)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        return self.wfile.write(content[:10] if kind == "cut" else content)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.url = dict(FILES), f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def mirrors(server, monkeypatch):
    def use(*kinds):
        for source in (datasets.MNIST, datasets.FashionMNIST):
            monkeypatch.setattr(source, "mirrors", [f"{server.url}/{kind}/" for kind in kinds])
            monkeypatch.setattr(
                source, "resources", [(name, md5(content)) for name, content in FILES.items()]
            )

    return use


@pytest.mark.parametrize(("dataset", "folder"), [(MNIST, "MNIST"), (FashionMNIST, "FashionMNIST")])
def test_it_downloads_once_from_the_first_mirror_that_works(mirrors, tmp_path, dataset, folder):
    mirrors("gone", "html", "cut", "good")
    images = dataset(tmp_path / "new").load("test")
    assert images.labels.tolist() == [7, 2]
    assert np.array_equal(images.pixels.flatten(1), PIXELS[:, :784])
    assert {path.name for path in (tmp_path / "new" / folder / "raw").iterdir()} == FILES.keys()
    mirrors("gone")
    assert dataset(tmp_path / "new").load("test").fingerprint() == images.fingerprint()


@pytest.mark.parametrize(("kind", "reason"), [("gone", "404"), ("html", "checksum"), ("cut", "checksum")])
def test_a_failed_download_leaves_nothing_and_names_the_hint(mirrors, tmp_path, kind, reason):
    mirrors(kind)
    with pytest.raises(InputError, match=f"{reason}.*--data-dir.*save it as .*raw/{IMAGES}"):
        MNIST(tmp_path).load("test")
    assert not list(tmp_path.iterdir())


def test_a_download_waits_for_a_server_that_pauses(mirrors, tmp_path, monkeypatch):
    mirrors("good")
    limits, limit = [], socket.socket.settimeout
    monkeypatch.setattr(
        socket.socket, "settimeout", lambda self, time: limits.append(time) or limit(self, time)
    )
    assert MNIST(tmp_path).load("test").labels.tolist() == [7, 2]
    assert not any(limits)


def test_a_full_disk_is_not_blamed_on_the_server(mirrors, tmp_path, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    mirrors("good")
    monkeypatch.setattr(datasets.utils, "download_url", fill)
    with pytest.raises(DiskFullError, match=f"disk is full.*{IMAGES}"):
        MNIST(tmp_path).load("test")
    assert not list(tmp_path.iterdir())


def test_a_damaged_file_is_named_and_kept(mirrors, tmp_path):
    mirrors("good")
    MNIST(tmp_path).load("test")
    damaged = tmp_path / "MNIST" / "raw" / LABELS
    damaged.write_text("<html>")
    with pytest.raises(InputError, match=f"{LABELS} fails its checksum.*Delete it"):
        MNIST(tmp_path).load("test")
    assert damaged.read_text() == "<html>"


def test_nothing_is_written_to_a_read_only_folder(mirrors, tmp_path):
    mirrors("good")
    tmp_path.chmod(0o555)
    with pytest.raises(InputError, match="not a writable folder"):
        MNIST(tmp_path).load("test")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def small_cifar(server, monkeypatch):
    batch = pickle.dumps({"data": PIXELS, "labels": [3, 8]})
    meta = pickle.dumps({"label_names": list("abcdefghij")})
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        for name, content in {"data_batch_1": batch, "test_batch": batch, "batches.meta": meta}.items():
            member = tarfile.TarInfo(f"cifar-10-batches-py/{name}")
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    server.files["cifar.tar.gz"] = archive.getvalue()
    for name, value in {
        "url": f"{server.url}/good/cifar.tar.gz",
        "tgz_md5": md5(archive.getvalue()),
        "train_list": [["data_batch_1", md5(batch)]],
        "test_list": [["test_batch", md5(batch)]],
        "meta": datasets.CIFAR10.meta | {"md5": md5(meta)},
    }.items():
        monkeypatch.setattr(datasets.CIFAR10, name, value)
    return archive.getvalue()


def test_cifar_is_downloaded_unpacked_and_checked(small_cifar, tmp_path):
    images = CIFAR10(tmp_path).load("test")
    assert np.array_equal(images.pixels.flatten(1), PIXELS)
    (tmp_path / "cifar-10-batches-py" / "data_batch_1").write_bytes(b"cut")
    with pytest.raises(InputError, match="data_batch_1 fails its checksum"):
        CIFAR10(tmp_path).load("train")


def test_a_cifar_archive_placed_by_hand_is_used(small_cifar, server, monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.CIFAR10, "url", f"{server.url}/gone/cifar.tar.gz")
    (tmp_path / datasets.CIFAR10.filename).write_bytes(small_cifar)
    assert CIFAR10(tmp_path).load("train").labels.tolist() == [3, 8]


def test_cifar100_has_the_fine_labels_and_unpickles_no_other_file(monkeypatch, tmp_path):
    batch = pickle.dumps({"data": PIXELS, "fine_labels": [49, 99], "coarse_labels": [10, 13]})
    meta = pickle.dumps({"fine_label_names": list(map(str, range(100)))})
    folder = tmp_path / "cifar-100-python"
    folder.mkdir()
    for name, content in {"train": batch, "test": batch, "meta": meta}.items():
        (folder / name).write_bytes(content)
    monkeypatch.setattr(datasets.CIFAR100, "train_list", [["train", md5(batch)]])
    monkeypatch.setattr(datasets.CIFAR100, "test_list", [["test", md5(batch)]])
    monkeypatch.setitem(datasets.CIFAR100.meta, "md5", md5(meta))
    images = CIFAR100(tmp_path).load("test")
    assert images.labels.tolist() == [49, 99]
    assert np.array_equal(images.pixels.flatten(1), PIXELS)
    (folder / "test").write_bytes(pickle.dumps({"data": PIXELS, "fine_labels": [0, 0]}))
    monkeypatch.setattr(pickle, "load", lambda *_, **__: pytest.fail("unpickled"))
    with pytest.raises(InputError, match="test fails its checksum"):
        CIFAR100(tmp_path).load("test")


def test_svhn_is_read_as_torchvision_reads_it(server, monkeypatch, tmp_path):
    file, name = io.BytesIO(), "test_32x32.mat"
    savemat(file, {"X": PIXELS.reshape(32, 32, 3, 2), "y": np.array([[10], [4]], np.uint8)})
    server.files[name] = file.getvalue()
    source = [f"{server.url}/good/{name}", name, md5(file.getvalue())]
    monkeypatch.setitem(datasets.SVHN.split_list, "test", source)
    images = SVHN(tmp_path).load("test")
    assert images.labels.tolist() == [0, 4]
    assert np.array_equal(images.pixels, datasets.SVHN(tmp_path, "test").data)


def test_tiny_imagenet_is_unpacked_and_labelled_by_sorted_id(server, monkeypatch, tmp_path):
    shades = {
        "train/n02/images/n02_0.JPEG": 10,
        "train/n02/images/n02_1.JPEG": 20,
        "train/n01/images/n01_0.JPEG": 30,
        "train/n01/images/n01_1.JPEG": 40,
        "val/images/val_10.JPEG": 50,
        "val/images/val_9.JPEG": 60,
        "test/images/test_0.JPEG": 70,
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("tiny-imagenet-200/wnids.txt", "n02\nn01\n")
        rows = "val_9.JPEG\tn02\t0\t32\t44\t62\nval_10.JPEG\tn01\t5\t5\t9\t9\n"
        archive.writestr("tiny-imagenet-200/val/val_annotations.txt", rows)
        for name, shade in shades.items():
            with archive.open(f"tiny-imagenet-200/{name}", "w") as member:
                Image.new("L", (64, 64), shade).save(member, "JPEG", quality=100)
    server.files["tiny.zip"] = file.getvalue()
    monkeypatch.setattr(tiny_imagenet, "_URL", f"{server.url}/good/tiny.zip")
    monkeypatch.setattr(tiny_imagenet, "_MD5", md5(file.getvalue()))
    monkeypatch.setattr(tiny_imagenet, "_IMAGES", {"train": 4, "test": 2})
    dataset = tiny_imagenet.TinyImageNet(tmp_path / "new")
    train, test = (dataset.load(split).to("cpu") for split in ("train", "test"))
    assert (train.pixels[:, 2, 0, 0].tolist(), train.labels.tolist()) == ([30, 10, 40, 20], [0, 1, 0, 1])
    assert (test.pixels[:, 2, 0, 0].tolist(), test.labels.tolist()) == ([60, 50], [1, 0])
    assert tiny_imagenet.TinyImageNet(tmp_path / "new").info.class_names == ("n01", "n02")
    (folder,) = (tmp_path / "new").iterdir()
    (folder / "val/images/val_9.JPEG").unlink()
    with pytest.raises(InputError, match="2 images to test on, not 1"):
        dataset.load("test")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "count", "first_labels"),
    [(MNIST, 60_000, [5, 0, 4, 1, 9]), (CIFAR10, 50_000, [6, 9, 9, 4, 1])],
)
def test_the_real_data_matches_its_info(data_dir, dataset, count, first_labels):
    images = dataset(data_dir).load("train")
    assert (len(images), images.labels[:5].tolist()) == (count, first_labels)
    std, mean = torch.std_mean(images.batch(torch.arange(0, count, 7), "cpu"), (0, 2, 3))
    assert mean.tolist() == pytest.approx(dataset.info.mean, abs=0.005)
    assert std.tolist() == pytest.approx(dataset.info.std, abs=0.005)
