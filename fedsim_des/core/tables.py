"""The layout of a result folder: the one definition that its writer and its readers share.

A table is a folder of Parquet parts. Each also has `method` (but for `clients`), `seed`, and a column per swept
key. `metrics` and `client_metrics` add a column per metric, and `clients` one per drawn delay, and `name` where the
data names its clients. Times are simulated seconds.
"""

from hashlib import sha256
from json import dumps, loads
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
BACKHAUL = "backhaul"
"""The table that a run with edge servers adds."""
CLIENT_IDS = "<clients>"
"""In a file of models for each client, whose the rows of every other tensor are."""
MOST_FINE_TUNED_BYTES = 2**28
"""A run's fine-tuned models are saved if together they take no more."""

_TOTALS = {
    "time": ("float64", "The simulated clock"),
    "cost": ("float64", "The price of all contacts so far"),
    "local_cost": ("float64", "The sum over contacts of the most gradient calls by one client"),
    "energy": ("float64", "Joules, with jobs in flight, idle clients and the server; missing without `power`"),
    "money": ("float64", "Money, jobs in flight included; missing without `price`"),
    "bytes": ("float64", "Bytes moved, down and up, jobs in flight included"),
    "epsilon": ("float64", "That of the worst-off client, at the method's `delta`; missing without `privacy`"),
}

_BOTTLENECK = "The link that held its download back for longest: `client`, `cell`, `backhaul` or `server`"

COLUMNS: dict[str, dict[str, tuple[str, str]]] = {
    "runs": {
        "status": ("string", "`target`, `budget`, `diverged`, `stalled` or `error`"),
        "reason": ("string", "Why it ended; for an error, the traceback"),
        "rounds": ("int64", "Updates of the server's model"),
        **_TOTALS,
        **{
            f"{total}_to_target": ("float64", f"`{total}` when the target was reached; missing if it never was")
            for total in ("rounds", *_TOTALS)
        },
        "mean_concurrency": ("float64", "The time average of the number of busy clients"),
    },
    "metrics": {"round": ("int64", "Updates so far; 0 is the start"), **_TOTALS},
    "contacts": {
        "contact": ("int64", "Its number in the run, from 0"),
        "round": ("int64", "The round in which it began, from 1"),
        "strategy": ("string", "`arbitrary`, `random` or `delegate`"),
        "start": ("float64", "When its jobs were sent"),
        "end": ("float64", "When the server stopped waiting for it"),
        "cost": ("float64", "Its price"),
        "price_factor": ("float64", "What a price profile multiplied the strategy's price by; otherwise 1"),
        "clients": ("int64", "How many clients it reached"),
        "slowest": ("int64", "The client that the server waited for longest"),
    },
    "jobs": {
        "contact": ("int64", "The contact that it belongs to"),
        "round": ("int64", "The round in which it was sent, from 1"),
        "client": ("int64", "Who did it"),
        "start": ("float64", "When it was sent"),
        "download_end": ("float64", "Missing if it ended before then"),
        "compute_end": ("float64", "Missing if it ended before then"),
        "end": ("float64", "When it arrived, died or was cancelled, or the run ended"),
        "outcome": ("string", "`used`, `late`, `dropped` or `unfinished`"),
        "staleness": ("int64", "Updates between its sending and its arrival; missing unless used"),
        "weight": ("float64", "Its factor in the update; 0 unless used, missing where the method has none"),
        "effective_weight": ("float64", "What `combine` really let through of that weight; missing where unknown"),
        "steps": ("int64", "The gradient calls that it was given, or that partial work cut it to"),
        "bytes_down": ("float64", "Bytes really moved"),
        "bytes_up": ("float64", "Bytes really moved"),
        "energy": ("float64", "Joules; missing without `power`"),
        "money": ("float64", "Missing without `price`"),
        "cell": ("int64", "Its client's cell; missing without one"),
        "download_bottleneck": ("string", f"{_BOTTLENECK}; missing in a fleet without cells"),
        "upload_bottleneck": ("string", "The same for its upload"),
    },
    "clients": {
        "client": ("int64", "Its id, from 0"),
        "group": ("string", "Its group's name"),
        "samples": ("int64", "Its training rows; missing without a `problem`"),
        "share": ("float64", "Its weight in the objective"),
    },
    "client_metrics": {
        "round": ("int64", "Updates so far"),
        "time": ("float64", "The simulated clock; missing for a baseline"),
        "client": ("int64", "One that has test rows. Each metric is on its own rows, and missing where undefined"),
        "test_rows": ("int64", "How many it has"),
        "job_time": ("float64", "What the method's usual job takes it on average, with the whole model each way"),
    },
}


def swept_value(stored: Any) -> Any:
    """The value behind a cell of a swept column, which is JSON text where the key's values are not all alike."""
    try:
        return loads(stored)
    except (TypeError, ValueError):
        return stored


def point_id(point: dict[str, Any], method: str) -> str:
    """A file name for a method at a sweep point. It is a hash, so no user's text reaches a path."""
    return sha256(dumps([point, method], sort_keys=True).encode()).hexdigest()[:12]


def model_path(folder: Path, point: dict[str, Any], method: str, seed: int) -> Path:
    """Where a run's final `state_dict` is."""
    return folder / "models" / f"{point_id(point, method)}-{seed}.safetensors"


def client_models_path(model: Path) -> Path:
    """Where the tensors are in which clients differ from that."""
    return model.with_stem(f"{model.stem}-clients")
