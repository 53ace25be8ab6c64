"""A small study with everything in it that a resume could lose."""

import pandas as pd

TABLES = ("runs", "metrics", "contacts", "jobs", "clients")
STEADY = {
    "clients": 5,
    "problem": {"data": "digits"},
    "fleet": {"compute": 3},
    "methods": {"m": {"batch_size": "full", "lr": 0.5}},
    "stop": {"rounds": 400},
}
ROUGH = {
    "clients": 12,
    "seeds": 3,
    "problem": {"data": {"kind": "synthetic", "samples": 600}},
    "fleet": {
        "compute": {"kind": "exponential", "mean": 1, "per": "job"},
        "upload": {"kind": "lognormal", "median": "30kbit/s", "sigma": 0.5},
        "dropout": {"probability": 0.1},
        "power": {"compute": "2W"},
    },
    "server": {"ingress": "60kbit/s", "detect_after": 0.5},
    "defaults": {"local_steps": 3, "batch_size": 8},
    "methods": {
        "sync": {"cohort": 4, "deadline": "quantile", "late": "finish", "compression": "quantize"},
        "buffered": {"algorithm": "fedbuff", "concurrency": 5, "buffer": 3, "server_optimizer": "momentum"},
    },
    "stop": {"rounds": 12},
    "target": {"train_loss": 1.9},
}


def assert_same_results(first, second, tables=TABLES):
    """Bit for bit, as plain pandas reads them, and with the same final models."""
    for table in tables:
        pd.testing.assert_frame_equal(pd.read_parquet(first / table), pd.read_parquet(second / table), check_exact=True)
    models = [{path.name: path.read_bytes() for path in folder.glob("models/*")} for folder in (first, second)]
    assert models[0] == models[1]
