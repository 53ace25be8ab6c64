"""Fit a fleet to a deployment's job log."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from pydantic import ValidationError

from fedsim_des.calibration.deployment import Deployment, Known, fit_deployment
from fedsim_des.calibration.groups import fleet_keys
from fedsim_des.calibration.keys import Fitted
from fedsim_des.calibration.limits import open_questions
from fedsim_des.calibration.log import LogSource, read_log
from fedsim_des.calibration.replay import Replay
from fedsim_des.core.errors import InputError

Times = str | float | Sequence[str | float] | None


def calibrate(
    *logs: LogSource,
    latency: Times = None,
    overhead: Times = None,
    payload: str | float | None = None,
    egress: str | None = None,
    ingress: str | None = None,
    transport: Any = None,
    clients: int | None = None,
    decimal: str | None = None,
) -> Fitted:
    """A `fleet` with a group for each client of the logs, and the `server` if its links are shared.

    A log is a file, a DataFrame or a result folder. The options say what is known beforehand, as a scenario would
    write it; `latency` and `overhead` may be lists, in the order of the clients' names. `clients` repeats the logged
    clients up to that many.
    """
    if not logs:
        raise InputError("there is no log to read")
    if decimal not in (None, ".", ","):
        raise InputError("'decimal' is '.' or ','")
    try:
        known = Known.model_validate(
            {"latency": latency, "overhead": overhead, "payload": payload, "transport": transport}
            | {"egress": egress, "ingress": ingress}
        )
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]}: {first['msg'].removeprefix('Value error, ')}") from None
    log = read_log(logs, decimal)
    if clients is not None and clients < len(log.names):
        raise InputError(f"'clients' repeats the log's {len(log.names)} clients, so it cannot be {clients}")
    deployment = fit_deployment(log, known)
    rounds = deployment.jobs.groupby("run")["round"]
    held = rounds.rank(method="dense") > np.floor(0.75 * rounds.transform("nunique")).clip(lower=1)
    used = deployment.jobs["outcome"] == "used"
    figures, notes = {}, ["No error on held-out rounds: the log has too few rounds."]
    if (held & used).any() and (~held & used).any():
        earlier = fit_deployment(replace(log, jobs=log.jobs[~held]), known)
        figures = _errors(replace(earlier, jobs=deployment.jobs), held & used)
        notes = [
            f"Error on {figures['rounds']:.0f} held-out rounds, the last quarter, under a fit to the others: "
            f"{figures['mean_round_error']:+.1%} in the mean round time. At the median, a round is out by "
            f"{figures['median_round_error']:.1%} and a job by {figures['median_job_error']:.1%}."
        ]
    return Fitted(fleet_keys(deployment, clients), figures, notes + log.notes + open_questions(deployment))


def _errors(deployment: Deployment, scored: pd.Series) -> dict[str, float]:
    """Run the keys that would be printed over all the jobs, and compare those that are `scored`."""
    jobs, keys = deployment.jobs, fleet_keys(deployment)
    groups = [{key: value for key, value in group.items() if key != "dropout"} for group in keys["fleet"]]
    replay = Replay(jobs, len(groups))
    seeds = range(int(np.clip(5000 // len(jobs), 1, 20)))
    times = pd.DataFrame({seed: replay(groups, keys.get("server", {}), seed).sum(axis=0) for seed in seeds}, jobs.index)
    by = [jobs["run"][scored], jobs["round"][scored]]
    logged, simulated = jobs["total_s"][scored].clip(lower=1e-9), times[scored]
    logged_rounds, simulated_rounds = logged.groupby(by).max(), simulated.groupby(by).max().mean(axis=1)
    return {
        "rounds": len(logged_rounds),
        "mean_round_error": float(simulated_rounds.mean() / logged_rounds.mean() - 1),
        "median_round_error": float((simulated_rounds / logged_rounds - 1).abs().median()),
        "median_job_error": float((simulated.mean(axis=1) / logged - 1).abs().median()),
    }
