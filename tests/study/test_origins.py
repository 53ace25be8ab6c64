"""A saved model, its scaler and its rows give the reported score from the user's raw data."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import fedsim_des as fd

BASE = {"seeds": 2, "fleet": {"compute": 1}, "methods": {"a": {}, "b": {"lr": 0.3}}, "stop": {"rounds": 3}}


def reported(results, seed, metric):
    return results.metrics.query("method == 'b' and seed == @seed")[metric].iloc[-1]


def loss(module, results, seed, x, y):
    module.load_state_dict(results.model("b", seed))
    classes = torch.tensor([results.class_names().index(label) for label in y])
    return torch.nn.functional.cross_entropy(module(torch.from_numpy(x)), classes).item()


@pytest.fixture
def visits(tmp_path):
    rng = np.random.default_rng(0)
    columns = {
        "age": rng.normal(1e6, 9, 150),
        "ward": rng.choice([1, 2, np.nan], 150),
        "same": 0.1,
        "site": rng.choice(["s1", "s2", "s10", "s11"], 150),
        "label": rng.choice(list("wxyz"), 150),
    }
    pd.DataFrame(columns).to_csv(tmp_path / "visits.csv", index=False)
    data = {"kind": "csv", "path": tmp_path / "visits.csv", "client": "site", "categorical": "ward"}
    return pd.read_csv(data["path"]), data | {"standardize": True}


def test_a_table_with_rows_and_clients_left_out(simulate, visits):
    table, data = visits
    problem = {
        "data": data | {"classes": ["w", "y", "z"], "samples": 40},
        "partition": {"kind": "natural", "subset": True},
        "test_fraction": 0.2,
        "validation_fraction": 0.1,
    }
    folder = simulate(BASE | {"clients": 3, "problem": problem}).folder
    data["path"].unlink()
    results = fd.load(folder)
    for seed in (0, 1):
        rows, scaler = results.rows(seed), results.scaler(seed)
        assert set(rows["split"][table["label"] == "x"]) == {"unused"}
        train = table[rows["split"] == "train"]
        assert len(train) == 40
        assert scaler.mean[0] == pytest.approx(train["age"].mean(), rel=1e-14)
        assert scaler["scale"][[0, -1]] == pytest.approx([train["age"].std(ddof=0), 1])
        used, names = rows["split"] != "unused", results.clients.query("seed == @seed")["name"].to_numpy()
        assert names[rows["client"][used].astype(int)].tolist() == table["site"][used].tolist()
        assert rows["client"][~used].isna().all()
        for split in ("train", "validation", "test"):
            own = table[rows["split"] == split]
            found = loss(torch.nn.Linear(5, 3), results, seed, scaler.transform(own), own["label"])
            assert found == pytest.approx(reported(results, seed, f"{split}_loss"), rel=1e-5)
    with pytest.raises(fd.InputError, match="unknown category 'ward=7'"):
        scaler.transform(table.assign(ward=7))
    with pytest.raises(fd.InputError, match="no column for the feature 'age'"):
        scaler.transform(table.drop(columns="age"))


@pytest.mark.parametrize("standardize", [True, False])
def test_images_with_a_test_split_of_their_own(simulate, tmp_path, standardize):
    rng = np.random.default_rng(0)
    x, y = rng.integers(256, size=(40, 16, 16, 3), dtype=np.uint8), rng.integers(4, size=40)
    np.savez(tmp_path / "images.npz", x=x[:25], y=y[:25], x_test=x[25:], y_test=y[25:])
    data = {"kind": "npz", "path": tmp_path / "images.npz", "classes": [0, 2, 3], "standardize": standardize}
    results = simulate(BASE | {"seeds": 1, "clients": 2, "problem": {"data": data, "model": "cnn"}})
    rows = results.rows()
    assert rows[["source", "row"]].to_numpy().tolist()[24:27] == [["train", 24], ["test", 0], ["test", 1]]
    assert rows["split"].tolist() == np.where(y == 1, "unused", ["train"] * 25 + ["test"] * 15).tolist()
    assert (
        rows.query("split == 'train'")["client"].value_counts().sort_index().tolist()
        == results.clients["samples"].tolist()
    )
    train = x[rows["split"] == "train"] / 255
    expected = (x / 255 - train.mean((0, 1, 2))) / train.std((0, 1, 2)) if standardize else x / 255
    np.testing.assert_allclose(results.scaler().transform(x), expected.transpose(0, 3, 1, 2), atol=1e-5)
    with pytest.raises(fd.InputError, match=r"shape \(16, 16, 3\)"):
        results.scaler().transform(x.transpose(0, 3, 1, 2))


def test_methods_and_points_share_files_and_added_seeds_get_theirs(simulate, visits):
    scenario = BASE | {"problem": {"data": visits[1], "test_fraction": 0.2}, "sweep": {"fleet.compute": [1, 2]}}
    first = simulate(scenario)
    assert len(list(first.folder.glob("instances/*"))) == 4
    assert "instances" not in first.tables
    grown = simulate(scenario | {"seeds": 3}, out=first.folder)
    assert len(list(first.folder.glob("instances/*"))) == 6
    assert not grown.rows(2).equals(grown.rows(1))
    with pytest.raises(fd.InputError, match="no seed 3"):
        grown.rows(3)
    swept = simulate(scenario | {"sweep": {"problem.test_fraction": [0.2, 0.4]}}, timing_only=True)
    assert (swept.rows(1, point={"problem.test_fraction": 0.4})["split"] == "test").sum() == 60
    with pytest.raises(fd.InputError, match="fits 2 sweep points"):
        swept.scaler(1)


def test_a_folder_that_has_none_says_why(timeline, tmp_path):
    with pytest.raises(fd.InputError, match="no `problem`"):
        timeline({"count": 2, "compute": 1}, {"rounds": 1}).rows(0)
    older = shutil.copytree(Path(__file__).parents[1] / "stored" / "format-1", tmp_path / "older")
    with pytest.raises(fd.InputError, match="a release that did not save them"):
        fd.load(older).scaler(0)
