"""Result folders written by hand, so that the analyses are tested apart from the simulator."""

import json
from itertools import count

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fedsim_des.analysis.results import Results
from fedsim_des.core.tables import COLUMNS

TARGET = {"metric": "train_loss", "threshold": 0.5, "above": False, "sustain": 1}


def write_folder(folder, tables, *, points=({},), target=TARGET, stop=None, costs=None, **manifest):
    """Write tables given as lists of rows, in two parts each. Columns that the rows lack are missing values."""
    runs = pd.DataFrame(tables.get("runs") or [{"method": "a", "seed": 0}])
    methods = {
        name: {"algorithm": "fedavg", "sampler": "uniform", "aggregation": "unbiased" if i else "normalised"}
        for i, name in enumerate(manifest.pop("methods", runs["method"].unique()))
    }
    costs = costs or {"arbitrary": 4, "random": 1, "delegate": 1}
    shared = {"target": target, "stop": stop or {"time": 100}, "costs": costs, "methods": methods}
    manifest = {
        "format_version": 1,
        "name": "study",
        "timing_only": False,
        "exact_targets": True,
        "seeds": sorted(set(runs["seed"].tolist())),
        "sweep": list(points[0]),
        "points": [{"values": values, **shared} for values in points],
        "notes": [],
        "versions": {"fedsim-des": "0.1.0"},
    } | manifest
    folder.mkdir(parents=True)
    (folder / "manifest.json").write_text(json.dumps(manifest))
    (folder / "scenario.yaml").write_text(f"name: {manifest['name']}\n", encoding="utf-8")
    for name, rows in tables.items():
        table = pa.Table.from_pandas(pd.DataFrame(rows), preserve_index=False).replace_schema_metadata()
        for column, (kind, _) in COLUMNS.get(name, {}).items():
            values = table[column] if column in table.column_names else pa.nulls(len(table))
            table = table.select([c for c in table.column_names if c != column])
            table = table.append_column(column, values.cast(kind))
        (folder / name).mkdir()
        for index, part in enumerate((table[: len(table) // 2], table[len(table) // 2 :])):
            pq.write_table(part, folder / name / f"{index}.parquet")
    return Results(folder)


def toy_tables(methods, seeds, point=None, groups=("phones", "laptops"), diverging=()):
    """A small study whose tables agree: 20 clients, 4 to a round, and a loss that falls at each method's pace."""
    tables = {name: [] for name in COLUMNS}
    for seed in range(seeds):
        delay = np.random.default_rng(seed).lognormal(0, 0.6, 20)
        for client in range(20):
            row = {"client": client, "group": groups[client // 10], "samples": 50 + client, "share": 0.05}
            tables["clients"].append({**(point or {}), "seed": seed, **row, "compute": delay[client]})
        for index, method in enumerate(methods):
            _toy_run(tables, {**(point or {}), "method": method, "seed": seed}, index, delay, method in diverging)
    return tables


def _toy_run(tables, key, index, delay, diverges):
    rng = np.random.default_rng([key["seed"], index])
    pace, strategy = rng.lognormal(-2.2 + 0.5 * np.sin(index * 1.3), 0.15), ("random", "arbitrary")[index % 2]
    price = 4 if strategy == "arbitrary" else 1
    now, arrival, rounds = 0.0, {}, 3 if diverges else 24
    for number in range(rounds + 1):
        if number:
            cohort = rng.choice(20, 4, replace=False)
            at = {**key, "contact": number - 1, "round": number, "start": now}
            for client in cohort:
                edges = now + np.cumsum([0.2, delay[client], 0.5])
                job = dict(zip(("download_end", "compute_end", "end"), edges, strict=True))
                job |= {"outcome": "used" if rng.random() < 0.9 else "late", "bytes_down": 10, "bytes_up": 10}
                tables["jobs"].append({**at, "client": client, "weight": 0.25, **job})
            now += 0.7 + delay[cohort].max()
            contact = {"strategy": strategy, "cost": price, "price_factor": 1, "end": now, "clients": 4}
            tables["contacts"].append({**at, **contact, "slowest": cohort[delay[cohort].argmax()]})
        loss = 2.3 * 1e4**number if diverges else 0.2 + 2.1 * np.exp(-pace * number)
        totals = {"time": now, "cost": price * number, "local_cost": 5 * number, "bytes": 80 * number}
        tables["metrics"].append({**key, "round": number, **totals, "train_loss": loss, "grad_norm": loss - 0.2})
        if loss <= 0.5 and not arrival:
            arrival = {f"{name}_to_target": value for name, value in {**totals, "rounds": number}.items()}
    ending = {"status": "diverged", "reason": "the loss is not finite"} if diverges else {"status": "budget"}
    tables["runs"].append({**key, **ending, "rounds": rounds, **totals, **arrival})


@pytest.fixture
def folder(tmp_path):
    """`write_folder`, into a fresh folder."""
    numbers = count()
    return lambda tables, **options: write_folder(tmp_path / f"study{next(numbers)}", tables, **options)


@pytest.fixture
def toy():
    return toy_tables
