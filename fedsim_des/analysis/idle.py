"""Runs that never trained, and the likely cause."""

from typing import Any

import pandas as pd

from fedsim_des.analysis.folder import Folder, remembered

OUTCOMES = ["used", "late", "dropped", "unfinished"]


@remembered
def idle_runs(folder: Folder) -> pd.DataFrame:
    """A row per run: its jobs by outcome, and whether it is `idle`, having ended no round or used no reply."""
    jobs = folder.sums("jobs", ["outcome"], lambda rows: {name: rows["outcome"] == name for name in OUTCOMES}).fillna(0)
    runs = folder.runs
    unheard = (jobs["used"] == 0) & (jobs.sum(axis=1) > 0)
    # A run may start at its target, and one that diverged or crashed has a cause of its own.
    idle = ((runs["rounds"] == 0) | unheard) & runs["status"].isin(["budget", "stalled"])
    return jobs.assign(idle=idle)


def likely_cause(jobs: pd.Series, method: dict[str, Any]) -> str:
    """Why runs with these counts of `OUTCOMES` did not train. `method` is the method's entry in the manifest."""
    options = method.get("definition", {})
    if not jobs.any():
        return "It sent no job: no client was online, or the budget does not cover one contact."
    if not jobs["used"] and jobs["late"] > jobs["dropped"]:
        if method.get("algorithm") == "flower":
            return "Each reply was an error, or came after the app's timeout."
        return "No reply came in time: raise its `deadline`."
    if options.get("start") == "full":
        return (
            "It starts by hearing from every client, and waits for slow and offline ones: "
            "set `start: cheap` and a `cohort`, or raise the budget in `stop`."
        )
    if not jobs["used"] and jobs["dropped"] > jobs["unfinished"]:
        return "Its jobs died before they replied: see the fleet's `dropout` and `availability`."
    return "The budget ran out while it waited for slow or offline clients: raise it in `stop`."
