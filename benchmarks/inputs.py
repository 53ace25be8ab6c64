"""Generated input files in every format that is read, and the list of what is registered."""

import gzip
import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

FEATURES, CLASSES, OWNERS = 37, 7, 13
rng = np.random.default_rng(0)


def _rows(count: int) -> dict:
    x = rng.standard_normal((count, FEATURES), np.float32).round(4)
    return {"x": x, "y": x[:, :CLASSES].argmax(axis=1), "client": np.arange(count) % OWNERS}


def _frame(count: int) -> pd.DataFrame:
    rows = _rows(count)
    return pd.DataFrame(rows["x"]).add_prefix("x").assign(label=[f"class {label}" for label in rows["y"]])


def _npz(path: Path, count: int) -> None:
    with path.open("wb") as file:
        np.savez(file, **_rows(count))


def _libsvm(path: Path, count: int) -> None:
    rows, line = _rows(count), " ".join(["%d", *(f"{index + 1}:%.4f" for index in range(FEATURES))])
    np.savetxt(path, np.column_stack([rows["y"], rows["x"]]), line)


def _leaf(path: Path, count: int) -> None:
    rows = _rows(count)
    x, y = rows["x"].astype(float).round(4), rows["y"]
    users = {f"u{i}": {"x": x[i::OWNERS].tolist(), "y": y[i::OWNERS].tolist()} for i in range(OWNERS)}
    sizes = [len(user["y"]) for user in users.values()]
    path.write_text(json.dumps({"users": list(users), "num_samples": sizes, "user_data": users}))


def _idx(path: Path, count: int, prefix: str = "", test: str = "t10k") -> None:
    path.mkdir()
    for split, rows in (("train", count), (test, count // 6)):
        images, labels = rng.integers(4, size=(rows, 28, 28), dtype=np.uint8) * 85, rng.integers(CLASSES, size=rows)
        for name, array in (("images-idx3", images), ("labels-idx1", labels.astype(np.uint8))):
            head = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            (path / f"{prefix}{split}-{name}-ubyte.gz").write_bytes(gzip.compress(head + array.tobytes(), 1))


def _cifar(path: Path, count: int) -> None:
    path.mkdir()
    for name in [*(f"data_batch_{number}.bin" for number in range(1, 6)), "test_batch.bin"]:
        rng.integers(CLASSES, size=(count // 15, 3073), dtype=np.uint8).tofile(path / name)


def _table(path: Path, header: bool = True, separator: str = ",", **columns: Any) -> None:
    pd.DataFrame(columns).round(3).to_csv(path, sep=separator, header=header, index=False)


def _hsdpa(path: Path, count: int) -> None:
    gaps = rng.integers(900, 1100, count)
    clocks = {"unix": 1_300_000_000 + gaps.cumsum() // 1000, "clock": gaps.cumsum()}
    _table(path, False, " ", **clocks, north=59.9, east=10.7, size=rng.integers(10**4, 10**6, count), gap=gaps)


def _ireland(path: Path, count: int) -> None:
    times = pd.date_range("2020-01-01", periods=count, freq="s").strftime("%Y.%m.%d_%H.%M.%S")
    _table(path, Timestamp=times, Operator="A", DL_bitrate=rng.integers(100, 50_000, count))


def _stays(count: int) -> np.ndarray:
    """Ten stays for each device, as (device, stay, start or end). All are online at first."""
    edges = rng.integers(600, 9000, (count // 10, 20)).cumsum(axis=1)
    return (edges - edges[:, :1]).reshape(-1, 10, 2)


def _stays_csv(path: Path, count: int) -> None:
    stays = _stays(count).reshape(-1, 2)
    _table(path, client=np.arange(len(stays)) // 10, start=stays[:, 0], end=stays[:, 1])


def _json(path: Path, entries: Any) -> None:
    path.write_text(json.dumps(dict(enumerate(entries))))


def _behaviour(path: Path, count: int) -> None:
    devices = _stays(count).swapaxes(1, 2).tolist()
    _json(path, ({"active": starts, "inactive": ends, "finish_time": ends[-1] + 600} for starts, ends in devices))


def _capacity(path: Path, count: int) -> None:
    _json(path, ({"computation": a, "communication": 100 * b} for a, b in rng.uniform(10, 90, (count, 2)).tolist()))


WRITERS: dict[str, Callable[[Path, int], Any]] = {
    "data npz": _npz,
    "data libsvm": _libsvm,
    "data csv": lambda path, count: _frame(count).to_csv(path, index=False),
    "data parquet": lambda path, count: _frame(count).to_parquet(path),
    "data leaf": _leaf,
    **dict.fromkeys(("data idx", "data mnist", "data fashion_mnist"), _idx),
    "data emnist": partial(_idx, prefix="emnist-byclass-", test="test"),
    "data cifar10": _cifar,
    "link hsdpa": _hsdpa,
    "link mahimahi": lambda path, count: _table(path, False, stamp=1 + rng.integers(3, size=count).cumsum()),
    "link two_column": lambda path, count: _table(path, False, " ", time=range(count), rate=rng.uniform(1, 9, count)),
    "link csv": _ireland,
    "availability flash": lambda path, count: _json(path, _stays(count).tolist()),
    "availability fedscale": _behaviour,
    "availability csv": _stays_csv,
    "devices fedscale": _capacity,
    "devices job_times": lambda path, count: _table(path, client=np.arange(count) // 10, time=rng.uniform(1, 9, count)),
}


def write(name: str, count: int) -> dict:
    if name not in WRITERS:
        raise LookupError(f"benchmarks/inputs.py cannot write the input of {name}")
    path = Path(f"{name} {count}".replace(" ", "-")).absolute()
    WRITERS[name](path, count)
    return {"path": str(path)}


def kinds() -> dict:
    """Each family's registered kinds, with the names of their options."""
    from fedsim_des.scenario.reference import families

    return {
        name: {kind: list(member.model_fields) for kind, member in family.kinds.items()}
        for name, family in families().items()
    }
