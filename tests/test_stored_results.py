"""A folder of each released format version keeps opening, whole. These folders are never written again."""

import shutil
from pathlib import Path

import pandas as pd
import pytest

import fedsim_des as fd
from fedsim_des.core.tables import COLUMNS, FORMAT_VERSION


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def folder(request, tmp_path):
    return Path(shutil.copytree(Path(__file__).parent / "stored" / f"format-{request.param}", tmp_path / "stored"))


def test_every_table_and_model_opens(folder):
    results = fd.load(folder)
    assert results.client_metrics.empty
    for name in (*COLUMNS.keys() - {"client_metrics"}, "tuning", "sampling"):
        assert len(results.table(name)) == len(pd.read_parquet(folder / name)) > 0
        assert set(COLUMNS.get(name, ())) <= set(results.table(name))
    # Four rounds of the slowest client's 4.5 s, at a price of 3, with 7 s of compute at 2 W in each.
    everyone = results.runs.query("method == 'everyone'")
    assert everyone[["time", "cost", "energy"]].to_numpy().tolist() == [[18, 12, 56]] * 2
    assert results.summary()["method"].tolist() == ["everyone", "learning"]
    assert results.model("learning", seed=1)["weight"].shape == (2, 2)
    assert results.class_names() is None
    assert "name" not in results.clients
    assert len(fd.load(folder / "trials").runs) == 2


def test_its_report_can_be_written(folder, command):
    assert command("report", folder)[0] == 0
    assert "everyone" in (folder / "report.html").read_text(encoding="utf-8")
