"""A change of structure changes no result. After one that is meant to, run this file to record them again."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fedsim_des as fd

STORED = Path(__file__).parent / "stored"


def digest(out):
    """For each method: its loss, and sums in which every job's client, times, bytes and weight take part."""
    results = fd.run(STORED / "recorded.yaml", out=out, workers=1, report=False, progress=False)
    jobs = results.jobs.fillna({"weight": 0})
    place = jobs.groupby(["method", "seed", "fleet.availability"], dropna=False).cumcount() + 1
    columns = jobs[["client", "start", "end", "steps", "bytes_down", "bytes_up", "weight"]].astype(float)
    sums = columns.assign(used=jobs["outcome"] == "used").mul(np.sqrt(place), axis=0).groupby(jobs["method"]).sum()
    totals = results.metrics.groupby("method")[["cost", "train_loss"]].sum()
    return sums.join(totals).astype(float).rename(index=str).sort_index()


def test_every_algorithm_and_sampler_gives_its_recorded_results(tmp_path):
    recorded = pd.read_csv(STORED / "recorded.csv", index_col="method", dtype=dict.fromkeys(range(1, 11), float))
    pd.testing.assert_frame_equal(digest(tmp_path / "out"), recorded, rtol=1e-7, check_index_type=False)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        digest(Path(folder) / "out").to_csv(STORED / "recorded.csv", float_format="%.10g")
