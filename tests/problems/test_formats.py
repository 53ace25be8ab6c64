import bz2
import gzip
import json
import lzma
import struct

import numpy as np
import pytest

LIBSVM = b"+1 1:0.5 3:2\n-1 2:1.25 # a comment\n+1\n"


def test_npz_as_keras_names_it(load, npz):
    images = np.arange(2 * 6 * 6 * 3, dtype=np.uint8).reshape(2, 6, 6, 3)
    instance = load(npz(x_train=images, y_train=[[1], [0]], X_test=images[:1], y_test=[[1]]), model="cnn")
    assert instance.train.x * 255 == pytest.approx(images.transpose(0, 3, 1, 2))
    assert (instance.train.y.tolist(), instance.test.y.tolist()) == ([1, 0], [1])


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": [[0, 1], [2, np.nan]], "y": [0, 1]}, "x has nan at row 1, column 1"),
        ({"x": [0.0, 1, 2], "y": [0, 1]}, "3 rows of x but 2 of y"),
        ({"x": [0.0, 1], "labels": [0, 1]}, "no array 'y'; it has x, labels"),
        ({"x": [0.0, 1], "y": [0, 1], "x_test": [1.0]}, "no array 'y_test'"),
        ({"x": [0.0, 1], "y": [0, 1], "clients": [0, 1]}, "an array 'clients'"),
        ({"x": [0.0, 1], "y": [0, 1], "client": [0]}, "clients have shape"),
        ({"x": [0.0, 1], "y": [0, 1], "x_test": [[1.0, 2]], "y_test": [0]}, "a test row has"),
        ({"x": [0.0, 1e300], "y": [0, 1]}, "too large for float32"),
        ({"x": np.array([{}, {}]), "y": [0, 1]}, "Object arrays cannot be loaded"),
        ({"x": ["a", "b"], "y": [0, 1]}, "x must hold real numbers"),
    ],
)
def test_bad_npz(refused, npz, arrays, message):
    assert refused(message, npz(**arrays)).key == ("problem", "data", "path")


@pytest.mark.parametrize("kind", ["npz", "libsvm", "leaf", "csv", "parquet", "cifar10"])
@pytest.mark.parametrize("name", ["noise", "noise.gz"])
@pytest.mark.parametrize("content", [b"", np.random.default_rng(0).bytes(500)], ids=["empty", "random"])
def test_a_file_of_another_kind(refused, tmp_path, kind, name, content):
    (tmp_path / name).write_bytes(content)
    assert refused("noise|no rows", {"kind": kind, "path": tmp_path / name}).key == ("problem", "data", "path")


@pytest.mark.parametrize(
    ("name", "pack"),
    [
        ("a", bytes),
        ("a.gz", gzip.compress),
        ("a.bz2", bz2.compress),
        ("a.xz", lzma.compress),
        ("a.txt", lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n\r\n")),
    ],
)
def test_libsvm(load, tmp_path, name, pack):
    (tmp_path / name).write_bytes(pack(LIBSVM))
    (tmp_path / "test").write_text("-1 4:7\n")
    instance = load({"kind": "libsvm", "path": tmp_path / name, "test_path": tmp_path / "test"})
    assert instance.train.x.tolist() == [[0.5, 0, 2, 0], [0, 1.25, 0, 0], [0, 0, 0, 0]]
    assert (instance.train.y.tolist(), instance.test.x.tolist()) == ([1, 0, 1], [[0, 0, 0, 7]])


def test_libsvm_from_zero_and_padded(load, tmp_path):
    (tmp_path / "a").write_text("0.5 0:1\n2 1:3\n")
    instance = load({"kind": "libsvm", "path": tmp_path / "a", "features": 3}, model="mlp")
    assert (instance.train.x.tolist(), instance.train.y.tolist()) == ([[1, 0, 0], [0, 3, 0]], [[0.5], [2]])


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"1 2:x", "convert"),
        (b"1 2:nan", "feature 2"),
        (b"1 1000000000:1", "above 10,000,000"),
        (b"1 99999999999999999999:1", "above 10,000,000"),
    ],
)
def test_libsvm_names_the_bad_line(refused, tmp_path, line, message):
    (tmp_path / "a").write_bytes(LIBSVM + line + b"\n" + LIBSVM)
    refused(f"line 4: .*{message}", {"kind": "libsvm", "path": tmp_path / "a"})


def test_libsvm_with_several_labels(load, refused, tmp_path):
    (tmp_path / "a").write_text("2,10 1:1\n 2:1\n7 1:2\n")
    refused("line 1: .*task: multilabel", data := {"kind": "libsvm", "path": tmp_path / "a"})
    instance = load(data | {"task": "multilabel"})
    assert (instance.class_names, instance.train.y.tolist()) == (["2", "7", "10"], [[1, 0, 1], [0, 0, 0], [0, 1, 0]])


def test_libsvm_too_large_to_make_dense(refused, tmp_path):
    (tmp_path / "a").write_bytes(b"0 9000000:1\n1 1:1\n" * 100_000)
    data = {"kind": "libsvm", "path": tmp_path / "a", "standardize": True}
    refused("200,000 rows of 9,000,000 float64 features would take", data)


def test_idx_types_and_damage(load, refused, tmp_path):
    images, labels = tmp_path / "train-images.idx2-short", tmp_path / "train-labels-idx1-ubyte"
    images.write_bytes(struct.pack(">4B2I4h", 0, 0, 0x0B, 2, 2, 2, 1, -2, 300, 4))
    labels.write_bytes(struct.pack(">4BI2B", 0, 0, 8, 1, 2, 1, 0))
    for data in ({"path": tmp_path}, {"path": images, "labels": labels}):
        instance = load({"kind": "idx", **data})
        assert (instance.train.x.tolist(), instance.train.y.tolist()) == ([[1, -2], [300, 4]], [1, 0])
    images.write_bytes(images.read_bytes()[:-1])
    refused("promises 20 bytes, and it has 19", {"kind": "idx", "path": tmp_path})
    labels.unlink()
    refused("must hold files named like", {"kind": "idx", "path": tmp_path})


def write_leaf(path, **users):
    content = {
        "users": list(users),
        "num_samples": [float(len(y)) for _, y in users.values()],
        "user_data": {name: {"x": x, "y": y} for name, (x, y) in users.items()},
    }
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((gzip.compress if path.suffix == ".gz" else bytes)(json.dumps(content).encode()))


def test_leaf_merges_files_and_users(load, tmp_path):
    write_leaf(tmp_path / "train/0.json", b=([[1, 2]], [0.0]), none=([], []))
    write_leaf(tmp_path / "train/0.json.gz", b=([[1, 2]], [0.0]), none=([], []))
    write_leaf(tmp_path / "train/1.json.gz", a=([[3, 4.5]], [1.0]), b=([[5, 6]], [1.0]))
    write_leaf(tmp_path / "test/0.json", stranger=([[7, 8]], [0.0]), a=([[9, 0]], [1.0]))
    data = {"kind": "leaf", "path": tmp_path}
    instance = load(data, model="mlp")
    assert [instance.train.x[instance.rows_of(i)].tolist() for i in range(2)] == [[[3, 4.5]], [[1, 2], [5, 6]]]
    assert (instance.task, instance.test.x[instance.test.rows].tolist()) == ("classification", [[9, 0]])
    assert len(load(data, test_clients="all").test.rows) == 2


def test_leaf_characters_share_one_vocabulary(load, tmp_path):
    write_leaf(tmp_path / "plays.json", lear=(["to b", "o be"], ["e", "!"]))
    instance = load({"kind": "leaf", "path": tmp_path})
    letters = np.array(instance.class_names)
    assert ["".join(row) for row in letters[instance.train.x]] == ["to b", "o be"]
    assert (letters[instance.train.y].tolist(), instance.outputs) == (["e", "!"], 6)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "not LEAF JSON"),
        ({"user_data": {"a": {"x": [[1], [1, 2]], "y": [0, 1]}}}, "user 'a': the rows are not all of one length"),
        ({"user_data": {"a": {"x": [[1]], "y": [0, 1]}}}, "user 'a': x and y"),
        ({"user_data": {"a": {"x": ["1.jpg", "2.jpg"], "y": [0, 1]}}}, "holds text"),
        ({"users": ["a"], "num_samples": [3], "user_data": {"a": {"x": [[1]], "y": [0]}}}, "3 rows, but it has 1"),
    ],
)
def test_bad_leaf(refused, tmp_path, content, message):
    (tmp_path / "a.json").write_text(json.dumps(content))
    refused(message, {"kind": "leaf", "path": tmp_path})


@pytest.mark.filterwarnings("error")
def test_real_mnist(load, shared_data):
    instance = load({"kind": "mnist", "path": shared_data / "mnist", "samples": 15129}, 100, partition="classes")
    assert (instance.input_shape, instance.samples.sum(), len(instance.test.rows)) == ((1, 28, 28), 15129, 10000)
    assert instance.train.y[:5].tolist() == [5, 0, 4, 1, 9]
    assert instance.train.x.mean() == pytest.approx(0.1307, abs=1e-4)


def test_real_femnist(load, shared_data):
    instance = load({"kind": "leaf", "path": shared_data / "femnist"}, test_clients="all")
    assert (len(instance.samples), instance.input_shape, instance.outputs) == (190 - 85, (1, 28, 28), 62)
    assert len(instance.train.rows) + len(instance.test.rows) == 18810


@pytest.mark.parametrize(("name", "shape"), [("mushrooms", (8124, 112)), ("duke.bz2", (44, 7129))])
def test_real_libsvm(load, shared_data, name, shape):
    instance = load({"kind": "libsvm", "path": shared_data / "libsvm" / name}, model="binary_logistic")
    assert (instance.train.x.shape, set(instance.train.y)) == (shape, {0, 1})
