import gzip
import hashlib
import io
import struct
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from fedsim_des.core.errors import InputWarning
from fedsim_des.problems.problem import Problem
from fedsim_des.problems.sources.named import Cifar10, Emnist, Mnist

IMAGES = np.random.default_rng(0).integers(256, size=(4, 28, 28), dtype=np.uint8)
LABELS = np.array([36, 1, 61, 36], dtype=np.uint8)


def idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


IDX_FILES = dict(zip(Mnist.checksums, map(idx, (IMAGES, LABELS, IMAGES[:2], LABELS[:2])), strict=True))


def md5(content):
    return hashlib.md5(content).hexdigest()


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A loopback server of `mirror.files`, and an empty cache."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.requests += 1
            content = server.files.get(self.path[1:])
            self.send_response(404 if content is None else 200)
            if server.says_length:
                self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            self.wfile.write(content or b"")

        def log_message(self, *arguments):
            pass

    monkeypatch.setenv("FEDSIM_DES_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.requests, server.url = {}, 0, f"http://127.0.0.1:{server.server_port}"
        server.says_length = False
        for source in (Mnist, Emnist, Cifar10):
            monkeypatch.setattr(source, "home", server.url)
        thread = threading.Thread(target=server.serve_forever, args=(0.01,))
        thread.start()
        yield server
        server.shutdown()
        thread.join()


@pytest.fixture
def mnist(mirror, monkeypatch):
    mirror.files = {name: gzip.compress(content) for name, content in IDX_FILES.items()}
    monkeypatch.setattr(Mnist, "checksums", {name: md5(content) for name, content in IDX_FILES.items()})
    return {"kind": "mnist", "url": mirror.url}


@pytest.mark.parametrize(("terminal", "says_length"), [(True, True), (True, False), (False, True)])
def test_progress_is_shown_on_a_terminal(load, mirror, mnist, capsys, monkeypatch, terminal, says_length):
    monkeypatch.setattr("rich.console.Console.is_terminal", terminal)
    mirror.says_length = says_length
    load(mnist)
    printed, size = capsys.readouterr(), len(mirror.files["train-images-idx3-ubyte.gz"]) / 1000
    assert not printed.out
    assert (f"{size:.1f}/{size:.1f} kB" in printed.err) == (terminal and says_length)
    assert ("━" in printed.err) == terminal


def test_downloads_once(load, mirror, mnist, tmp_path):
    instance = load(mnist)
    assert instance.train.x[:, 0] * 255 == pytest.approx(IMAGES)
    assert load(mnist, dtype="float64").test.y.tolist() == [1, 0]
    assert Problem(data=mnist).data.files() == [tmp_path / "cache/mnist" / name for name in IDX_FILES]
    assert mirror.requests == 4


@pytest.mark.parametrize("content", [gzip.compress(idx(IMAGES[::-1])), b"<html>Sign in</html>", None])
def test_a_failed_download_is_not_kept_and_says_what_to_do(load, refused, mirror, mnist, tmp_path, content):
    mirror.files["train-images-idx3-ubyte.gz"] = content
    folder = tmp_path / "cache/mnist"
    message = str(refused("cannot download", mnist))
    assert all(part in message for part in (*IDX_FILES, str(folder)))
    assert not list(folder.iterdir())
    for name, original in IDX_FILES.items():
        (folder / name).write_bytes(gzip.compress(original, 1))
    assert (load(mnist).samples.tolist(), mirror.requests) == ([4], 1)


def test_a_damaged_cache_is_named(load, refused, mnist, tmp_path):
    load(mnist)
    (tmp_path / "cache/mnist/t10k-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS[2:])))
    refused("t10k-labels.*delete it.*MD5", mnist)


def test_a_folder_is_read_with_no_download(load, refused, mirror, tmp_path):
    data = {"kind": "mnist", "path": tmp_path}
    refused("Put train-images-idx3-ubyte.gz, .* into the folder", data)
    (tmp_path / "MNIST/raw").mkdir(parents=True)
    for name, content in IDX_FILES.items():
        (tmp_path / "MNIST/raw" / name).write_bytes(gzip.compress(content))
        (tmp_path / "MNIST/raw" / name.removesuffix(".gz")).write_bytes(content)
    with pytest.warns(InputWarning, match="not the published mnist"):
        assert load(data).samples.tolist() == [4]
    assert [path.suffix for path in Problem(data=data).data.files()] == [""] * 4
    assert mirror.requests == 0


def test_emnist_is_turned_upright(load, refused, mirror, monkeypatch, tmp_path):
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in IDX_FILES.items():
            archive.writestr(f"gzip/emnist-byclass-{name.replace('t10k', 'test')}", gzip.compress(content))
        archive.extractall(tmp_path / "unpacked")
    mirror.files["gzip.zip"] = packed.getvalue()
    monkeypatch.setattr(Emnist, "checksums", {"gzip.zip": md5(packed.getvalue())})
    for path in (None, tmp_path / "unpacked", tmp_path / "cache/emnist"):
        instance = load({"kind": "emnist", "path": path, "classes": [36, 61]})
        assert instance.train.x[:, 0] * 255 == pytest.approx(IMAGES[[0, 2, 3]].transpose(0, 2, 1))
        assert (instance.train.y.tolist(), instance.test.y.tolist()) == ([0, 1, 0], [0])
    refused("has no gzip/emnist-letters", {"kind": "emnist", "split": "letters"})


def test_cifar_records(load, refused, mirror, monkeypatch, tmp_path):
    folder = tmp_path / "unpacked/cifar-10-batches-bin"
    folder.mkdir(parents=True)
    for label, name in enumerate(Cifar10.batches):
        (folder / name).write_bytes(bytes([label, 51, *[255] * 1023, *[0] * 1024, *[102] * 1024]))
    with tarfile.open(packed := tmp_path / "cifar-10-binary.tar.gz", "w:gz") as archive:
        archive.add(folder, folder.name)
    mirror.files[packed.name] = packed.read_bytes()
    monkeypatch.setattr(Cifar10, "checksums", {packed.name: md5(packed.read_bytes())})
    for path in (None, folder.parent, packed):
        instance = load({"kind": "cifar10", "path": path})
        assert (instance.train.y.tolist(), instance.test.y.tolist()) == ([0, 1, 2, 3, 4], [5])
        assert instance.train.x[0, :, 0, :2] == pytest.approx(np.array([[0.2, 1], [0, 0], [0.4, 0.4]]))
    with tarfile.open(packed, "w:gz") as archive:
        archive.add(folder / "test_batch.bin", "cifar-10-batches-py/test_batch")
    refused("pickle, which is never read", {"kind": "cifar10", "path": packed})
