"""From a group's rows to Parquet files, in memory."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedsim_des.core.tables import COLUMNS
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.ledger import Rows
from fedsim_des.study.plan import Arm, Plan


def encode_rows(rows: Rows, arm: Arm, plan: Plan) -> dict[str, bytes]:
    """A Parquet file for each table that has rows."""
    tables = {name: _standard(name, records, arm, plan) for name, records in rows.standard.items() if records}
    for name, blocks in rows.extra.items():
        tables[name] = pa.concat_tables(map(_block, blocks), promote_options="permissive")
    return {name: encode(table, {"method": arm.name} | arm.setup.values) for name, table in tables.items()}


def encode_clients(federations: list[Federation], arm: Arm, plan: Plan) -> bytes:
    tables = []
    for fed in federations:
        drawn = fed.oracle.columns()
        samples = fed.samples if fed.instance else None
        columns = {"client": np.arange(fed.clients), "samples": samples, "share": fed.shares, **drawn}
        types = _types("clients", plan) | {"seed": "int64"}
        arrays = {name: _column(columns.get(name), kind, fed.clients) for name, kind in types.items()}
        tables.append(pa.table(arrays | {"seed": np.full(fed.clients, fed.seed)}))
    return encode(pa.concat_tables(tables), arm.setup.values)


def encode(table: pa.Table, keys: Mapping[str, Any]) -> bytes:
    """A Parquet file of `table`, with a constant column in front for each of `keys`."""
    for position, (name, value) in enumerate(keys.items()):
        # With `clients` swept, the contacts table's own column of that name gives way.
        if name in table.column_names:
            table = table.rename_columns({name: f"{name}_reached"})
        table = table.add_column(position, name, pa.repeat(value, len(table)))
    sink = pa.BufferOutputStream()
    text = [field.name for field in table.schema if field.type == pa.string()]
    pq.write_table(table, sink, use_dictionary=[*text, *keys, "seed"], compression="zstd")
    return sink.getvalue().to_pybytes()


def _types(table: str, plan: Plan) -> dict[str, str]:
    standard = {name: kind for name, (kind, _) in COLUMNS[table].items()}
    return {"seed": "int64"} | standard | dict.fromkeys(plan.extra_columns.get(table, ()), "float64")


def _standard(table: str, records: list[tuple], arm: Arm, plan: Plan) -> pa.Table:
    names = ["seed", *COLUMNS[table], *(arm.setup.metrics if table == "metrics" else ())]
    columns = dict(zip(names, zip(*records, strict=True), strict=True))
    if arm.setup.scenario.problem is None and arm.setup.scenario.payload is None:  # Nothing says how large a vector is.
        columns = {name: values for name, values in columns.items() if not name.startswith("bytes")}
    return pa.table(
        {name: _column(columns.get(name), kind, len(records)) for name, kind in _types(table, plan).items()}
    )


def _column(values: Any, kind: str, length: int) -> pa.Array:
    arrow_type = pa.type_for_alias(kind)
    return pa.nulls(length, arrow_type) if values is None else pa.array(values, arrow_type)


def _block(columns: dict[str, Any]) -> pa.Table:
    return pa.table(dict(zip(columns, np.broadcast_arrays(*map(np.atleast_1d, columns.values())), strict=True)))
