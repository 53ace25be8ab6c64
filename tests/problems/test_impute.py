"""Missing values."""

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import fedsim_des as fd

RNG = np.random.default_rng(0)
X = np.where(RNG.random((60, 3)) < 0.25, np.nan, RNG.lognormal(size=(60, 3)).round(2))
Y = RNG.integers(2, size=60)
GAPS = ["", "NA", "NaN", "?", "null", "n/a", "#N/A"]


def written(path):
    table = pd.DataFrame(X, columns=list("abc")).map(lambda v: RNG.choice(GAPS) if np.isnan(v) else v)
    table.assign(ward=RNG.choice(["x", "y", "?", "NA", ""], 60), label=Y).to_csv(path, index=False)
    return {"kind": "csv", "path": path}


@pytest.fixture(params=["csv", "parquet", "npz", "nullable", "masked"])
def source(request, tmp_path, npz):
    table = pd.DataFrame(X, columns=list("abc")).convert_dtypes()
    table.assign(label=Y).to_parquet(tmp_path / "t.parquet")
    return {
        "csv": written(tmp_path / "t.csv") | {"ignore": "ward"},
        "parquet": {"kind": "parquet", "path": tmp_path / "t.parquet"},
        "npz": npz(x=X, y=Y),
        "nullable": {"kind": lambda: (table, Y)},
        "masked": {"kind": lambda: (np.ma.array(np.nan_to_num(X), mask=np.isnan(X)), Y)},
    }[request.param]


@pytest.mark.parametrize(("impute", "standardize"), [("median", True), ("mean", False), (0, True)])
def test_gaps_are_filled_from_the_training_rows_as_scikit_learn_does(load, source, impute, standardize):
    instance = load(source | {"impute": impute, "standardize": standardize}, test_fraction=0.4, dtype="float64")
    steps = SimpleImputer(strategy=impute or "constant"), StandardScaler() if standardize else None
    np.testing.assert_allclose(instance.test.x, make_pipeline(*steps).fit(X[instance.train.rows]).transform(X))


def test_without_impute_the_refusal_points_to_it(refused, source):
    refused("row .*column .*set 'impute'", source)


def test_what_is_no_gap_is_still_refused(refused, tmp_path, npz):
    for cells, cause in {"inf,0": "finite", "1O,0": "'1O'", "1,": "column 'label'"}.items():
        (tmp_path / "t.csv").write_text(f"a,label\n1,0\n,1\n2,1\n{cells}\n")
        refused(cause, {"kind": "csv", "path": tmp_path / "t.csv", "impute": "mean"})
    refused("feature 1 .*no value", npz(x=X * [1, np.nan, 1], y=Y) | {"impute": "median"})


def test_the_scaler_gives_the_reported_score_from_the_table_with_its_gaps(tmp_path):
    data = written(tmp_path / "t.csv") | {"impute": "median", "standardize": True, "categorical": "ward"}
    problem = {"data": data, "test_fraction": 0.4, "model": "binary_logistic"}
    scenario = {"clients": 3, "seeds": 2, "problem": problem, "methods": {"fedavg": {}}, "stop": {"rounds": 2}}
    results = fd.run(scenario, out=tmp_path / "out", report=False, workers=1)
    assert results.feature_names()[3:] == ["ward=", "ward=x", "ward=y"]
    for seed in (0, 1):
        rows, scaler, model = results.rows(seed), results.scaler(seed), results.model("fedavg", seed)
        assert rows["client"].notna().all()
        assert scaler.fill[:3] == pytest.approx(np.nanmedian(X[rows["split"] == "train"], 0))
        test = pd.read_csv(data["path"])[rows["split"] == "test"]
        z = scaler.transform(test) @ np.asarray(model["weight"])[0] + float(model["bias"])
        reported = results.metrics.query(f"seed == {seed}")["test_loss"].iloc[-1]
        assert np.logaddexp(0, z * (1 - 2 * test["label"])).mean() == pytest.approx(reported, 1e-5)
