"""How a metric is spread over the clients: over all of them, in each group of the fleet, and by their speed."""

from typing import Literal, get_args

import numpy as np
import pandas as pd

from fedsim_des.analysis.folder import Folder, remembered
from fedsim_des.analysis.targets import own_target
from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.tables import COLUMNS
from fedsim_des.core.target import split_percentile

By = Literal["group", "cell", "speed", "client"] | None
CUTS = get_args(get_args(By)[0])
QUARTERS = ["fastest quarter", "second quarter", "third quarter", "slowest quarter"]
PERCENTILES = {"p10": 0.1, "p25": 0.25, "median": 0.5, "p75": 0.75, "p90": 0.9}


def client_metric_names(folder: Folder) -> list[str]:
    fixed = {*folder.keys, "seed", *COLUMNS["client_metrics"]}
    return [name for name in folder._dataset("client_metrics").schema.names if name not in fixed]


def main_client_metric(folder: Folder) -> str | None:
    """The test score behind the target, or else the accuracy, or else the first test metric."""
    names = client_metric_names(folder)
    aimed = target.metric if (target := own_target(folder, 0)) else ""
    score = (split_percentile(aimed) or (aimed,))[0].partition("_")[2]
    wanted = [f"test_{score}"] * (score != "loss" or aimed.startswith("test_")) + ["test_accuracy"]
    return next((name for name in (*wanted, *sorted(names, key=lambda n: n[:5] != "test_")) if name in names), None)


@remembered
def last_scores(folder: Folder, metric: str) -> pd.DataFrame:
    """A row for each client of each run, at its last evaluation: `score`, and the client's `name` and `CUTS`."""
    if not (names := client_metric_names(folder)):
        raise InputError("this study has no scores for each client: they need training, and test rows")
    if metric not in names:
        raise InputError(unknown("metric", metric, names))
    last = folder.runs["rounds"].to_numpy()
    batches = folder.scan("client_metrics", ["round", "client", "job_time", metric])
    rows = pd.concat([batch[batch["round"] == last[batch["run"]]] for batch in batches], ignore_index=True)
    rows = rows.rename(columns={metric: "score"}).assign(
        point=folder.points_of(folder.runs)[rows["run"]], seed=folder.runs["seed"].to_numpy()[rows["run"]]
    )
    who = ["point", "seed", "client"]
    # One order for all methods, so that a quarter is the same clients under each. Clients that tie stay together.
    times = (own := rows.groupby(who)["job_time"].mean()).groupby(level=["point", "seed"])
    quarter = (4 * (times.rank() - 0.5) / times.transform("size")).fillna(3).astype(int)
    # However many tie, the slowest are in the last quarter, and the fastest in the first.
    least, most = times.transform("min"), times.transform("max")
    quarter = quarter.mask((own == least) & (own < most), 0).mask((own == most) & (own > least), 3)
    speed = pd.Series(pd.Categorical.from_codes(quarter, pd.Index(QUARTERS)), quarter.index, name="speed")
    fleet = folder.clients.assign(point=folder.points_of(folder.clients))
    fleet = fleet.reindex(columns=[*who, "group", "cell", "name"]).astype({"cell": "Int64"})
    return rows.join(speed, on=who).merge(fleet, how="left", on=who)


@remembered
def spread(folder: Folder, metric: str | None = None, by: By = None) -> pd.DataFrame:
    """A metric over the clients at the end of a run: their `count`, `mean`, `p10`, `p25`, `median`, `p75` and `p90`.

    Each is the median over seeds. There is a row for each method or, with `by`, for each `group` or `cell`, each
    quarter of the clients by `speed`, or each `client`. By default the metric is the test score behind the target.
    """
    if by not in (None, *CUTS):
        raise InputError(unknown("value of `by`", by, CUTS))
    if by == "cell" and "cell" not in folder.clients:
        raise InputError("this fleet has no cells")
    rows = last_scores(folder, metric or main_client_metric(folder) or "").dropna(subset="score")
    if by == "client" and rows["name"].notna().all():
        rows = rows.assign(client=rows["name"])
    parts = [by] if by else []
    scores = rows.groupby(["run", *parts], observed=True)["score"]
    with np.errstate(invalid="ignore"):
        columns = {name: scores.quantile(share) for name, share in PERCENTILES.items()}
    per_run = pd.DataFrame({"count": scores.size(), "mean": scores.mean(), **columns}).reset_index()
    case = np.searchsorted([case.runs[0] for case in folder.cases], per_run.pop("run"), side="right") - 1
    medians = per_run.assign(case=case).groupby(["case", *parts], observed=True).median().reset_index()
    keys = folder.by_case([]).iloc[medians.pop("case")].reset_index(drop=True)
    return pd.concat([keys, medians], axis=1)
