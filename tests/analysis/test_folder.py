import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

from fedsim_des.analysis.results import Results
from fedsim_des.core.errors import InputError
from fedsim_des.core.tables import COLUMNS, model_path

POINTS = [
    {"defaults.lr": 1, "fleet.compute": '{"kind": "exponential"}'},
    {"defaults.lr": 0.1, "fleet.compute": '{"kind": "exponential"}'},
    {"defaults.lr": 0.1, "fleet.compute": None},
]


@pytest.fixture
def swept(folder):
    runs = [
        {**point, "method": method, "seed": seed, "status": "budget", "rounds": 100 * index + seed}
        for seed in (10, 2)
        for method in "az"
        for index, point in reversed(list(enumerate(POINTS)))
    ]
    keys = pd.DataFrame(runs).drop(columns=["status", "rounds"])
    metrics = pd.concat(keys.assign(round=number) for number in (0, 2, 1))
    return folder({"runs": runs, "metrics": metrics, "sampling": runs}, points=POINTS, methods="za")


def test_tables_are_stably_sorted_by_point_then_scenario_order_then_seed(swept):
    assert swept.runs["rounds"].tolist() == [2, 10, 2, 10, 102, 110, 102, 110, 202, 210, 202, 210]
    assert "".join(swept.runs["method"]) == "zzaa" * 3
    assert swept.metrics["round"].tolist() == [0, 2, 1] * 12
    assert swept.table("sampling")["rounds"].tolist() == swept.runs["rounds"].tolist()
    assert swept.summary()["rounds"].tolist() == [6, 6, 106, 106, 206, 206]


def test_a_point_is_picked_by_enough_of_its_values(swept):
    assert swept.point_index({"defaults.lr": 1}) == 0
    assert swept.point_index({"defaults.lr": 0.1, "fleet.compute": {"kind": "exponential"}}) == 1
    assert swept.point_index({"fleet.compute": None}) == swept.point_index(2) == 2
    for point, message in [(None, "fits 3"), ({"defaults.lr": 7}, "fits 0"), ({"lr": 1}, "unknown swept key")]:
        with pytest.raises(InputError, match=message):
            swept.point_index(point)


def test_a_point_is_picked_by_a_quantity_in_any_unit(folder):
    points = [{"fleet.compute": value} for value in ("2s", "100ms", "60", "1min")]
    results = folder({"runs": [{"method": "a", "seed": 0} | point for point in points]}, points=points)
    found = [results.point_index({"fleet.compute": value}) for value in (2, "2000ms", 0.1, 60, "1min")]
    assert found == [0, 0, 1, 2, 3]
    assert results.point_index(np.int64(1)) == 1
    with pytest.raises(InputError, match="fits 0"):
        results.point_index({"fleet.compute": "2MB"})


def test_a_model_is_found_by_method_seed_and_point(swept):
    import torch
    from safetensors.torch import save_file

    path = model_path(swept.folder, POINTS[0], "a", 10)
    path.parent.mkdir()
    save_file({"weight": torch.tensor([1.0, 2.0])}, path)
    assert swept.model("a", seed=10, point={"defaults.lr": 1})["weight"].tolist() == [1, 2]
    for method, seed, message in [
        ("a", 2, "no model was saved"),
        ("a", 3, "It has: 2, 10"),
        ("b", 2, "unknown method"),
    ]:
        with pytest.raises(InputError, match=message):
            swept.model(method, seed, point=0)
    assert swept.tables == [*COLUMNS, "sampling"]


def test_a_swept_key_may_share_its_name_with_a_column(folder):
    key, sizes = {"method": "a", "seed": 0}, (20, 4)
    runs = [{**key, "clients": size, "status": "budget"} for size in sizes]
    contact = {**key, "clients_reached": 4, "strategy": "random"}
    contacts = [{**contact, "clients": size, "price_factor": size} for size in sizes]
    results = folder({"runs": runs, "contacts": contacts}, points=[{"clients": size} for size in sizes])
    assert results.summary()[["clients", "cost_random"]].to_numpy().tolist() == [[20, 20], [4, 4]]


def test_a_missing_table_is_empty_and_an_unknown_one_is_refused(swept):
    assert swept.jobs.empty
    assert set(swept.jobs) == {*swept.sweep, "method", "seed", *COLUMNS["jobs"]}
    with pytest.raises(InputError, match="Did you mean 'sampling'"):
        swept.table("samplng")


def test_parts_may_differ_in_their_columns(swept):
    extra = swept.metrics[:1].assign(test_accuracy=0.5)
    extra.to_parquet(swept.folder / "metrics" / "2.parquet")
    assert Results(swept.folder).metrics["test_accuracy"].dropna().tolist() == [0.5]


@pytest.mark.filterwarnings("ignore:Only . of")
def test_rows_of_unfinished_runs_stay_out_of_analyses(folder, toy):
    tables = toy(["a", "b"], 3)
    finished = {name: [row for row in rows if row["seed"] < 2] for name, rows in tables.items()}
    interrupted, clean = folder({**tables, "runs": finished["runs"]}, seeds=[0, 1, 2]), folder(finished)
    assert set(interrupted.jobs["seed"]) == {0, 1, 2}
    for analysis in (Results.summary, Results.curves, lambda r: r.activity.groups(), lambda r: r.activity.waste()):
        pd.testing.assert_frame_equal(analysis(interrupted), analysis(clean))


@pytest.mark.parametrize(
    ("manifest", "message"),
    [
        (None, "no readable manifest.json"),
        ("{", "not JSON"),
        ("[]", "not written by fedsim-des"),
        ('{"name": "a web app"}', "not written by fedsim-des"),
        (json.dumps({"format_version": 2}), "result format 2.*Upgrade"),
    ],
)
def test_other_folders_are_refused(tmp_path, manifest, message):
    if manifest:
        (tmp_path / "manifest.json").write_text(manifest)
    with pytest.raises(InputError, match=message):
        Results(tmp_path)


def test_a_damaged_part_is_named(swept):
    (swept.folder / "runs" / "0.parquet").write_bytes(b"half a file")
    with pytest.raises(InputError, match=r"damaged.*0\.parquet"):
        Results(swept.folder).summary()


def test_the_closing_table_imports_no_slow_library(folder, toy):
    code = """if True:
        import sys, rich.console
        from fedsim_des.analysis import console, results
        console.print_summary(results.Results(sys.argv[1]), rich.console.Console())
        assert not {"torch", "matplotlib", "scipy.stats"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code, folder(toy(["a", "b"], 2)).folder], check=True, capture_output=True)
