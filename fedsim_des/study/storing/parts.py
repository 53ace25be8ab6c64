"""From a group's rows to Parquet files, in memory."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from fedsim_des.core.tables import COLUMNS
from fedsim_des.federation.ledger import Rows
from fedsim_des.federation.simulation import Simulation
from fedsim_des.study.planning.plan import Case, Plan

PACK_FROM = 10_000


@dataclass
class SliceResult:
    """What a worker brings back from a time slice, to be committed."""

    snapshot: Any
    """None once every run has ended."""
    progress: float
    parts: dict[str, bytes]
    models: dict[int, bytes] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    seconds: float = 0.0
    setup_seconds: float = 0.0
    """What it took to get going, which each further time slice costs again."""
    runs: list[tuple] = field(default_factory=list)
    """The rows of `runs`, once all have ended. The folder encodes them, with the list of the group's files."""
    origins: dict[int, dict[str, bytes]] = field(default_factory=dict)
    """Once all have ended: the rows and the scaler of each seed that the group describes."""
    computed_by: list[str] = field(default_factory=list)
    """The engine's backends that took part."""
    untouched: bool = False
    """Whether a larger budget would have led to the same snapshot."""
    client_models: dict[int, bytes] = field(default_factory=dict)


class Packer:
    """Moves rows into columns as a time slice goes, where they take a fifth of the memory."""

    def __init__(self, rows: Rows, case: Case, plan: Plan) -> None:
        self.rows, self.case, self.plan = rows, case, plan
        self.tables: dict[str, list[pa.Table]] = defaultdict(list)
        self.packed_jobs = 0

    def count_jobs(self) -> int:
        """The jobs' rows so far, after packing them if they are many."""
        if len(self.rows.standard["jobs"]) >= PACK_FROM:
            self._pack()
        return self.packed_jobs + len(self.rows.standard["jobs"])

    def files(self) -> dict[str, bytes]:
        """A Parquet file for each table that has rows."""
        self._pack()
        return {
            name: encode(pa.concat_tables(tables, promote_options="permissive"), self.case.keys)
            for name, tables in self.tables.items()
        }

    def _pack(self) -> None:
        self.packed_jobs += len(self.rows.standard["jobs"])
        for name, records in self.rows.standard.items():
            if records:
                self.tables[name].append(standard_table(name, records, self.case, self.plan))
        for name, blocks in self.rows.extra.items():
            self.tables[name] += map(_block, blocks)
        self.rows.standard.clear()
        self.rows.extra.clear()


def encode_clients(simulations: list[Simulation], case: Case, plan: Plan) -> bytes:
    tables = []
    for run in simulations:
        drawn, clients = run.fleet.columns(), run.setting.clients
        samples = run.samples if run.instance else None
        columns: dict[str, Any] = {"client": np.arange(clients), "samples": samples, "share": run.shares, **drawn}
        if run.instance and run.instance.client_names:
            columns["name"] = list(map(str, run.instance.client_names))
        if "cell" in columns:
            columns["cell"] = pa.array(columns["cell"], from_pandas=True).cast("int64")
        types = _types("clients", plan)
        arrays = {name: _column(columns.get(name), kind, clients) for name, kind in types.items()}
        tables.append(pa.table(arrays | {"seed": np.full(clients, run.seed)}))
    return encode(pa.concat_tables(tables), case.setup.values)


def encode(table: pa.Table, keys: Mapping[str, Any]) -> bytes:
    """A Parquet file of `table`, with a constant column in front for each of `keys`."""
    for position, (name, value) in enumerate(keys.items()):
        # With `clients` swept, the contacts table's own column of that name gives way.
        if name in table.column_names:
            table = table.rename_columns({name: f"{name}_reached"})
        table = table.add_column(position, name, pa.repeat(value, len(table)))
    sink = pa.BufferOutputStream()
    text = [field.name for field in table.schema if field.type == pa.string()]
    pq.write_table(table, sink, use_dictionary=[*text, *keys, "seed"], compression="zstd", write_page_checksum=True)
    return sink.getvalue().to_pybytes()


def _types(table: str, plan: Plan) -> dict[str, str]:
    standard = {name: kind for name, (kind, _) in COLUMNS[table].items()}
    kinds = {"name": "string", "cell": "int64"} if table == "clients" else {}
    extra = {name: kinds.get(name, "float64") for name in plan.extra_columns.get(table, ())}
    return {"seed": "int64"} | standard | extra


def standard_table(table: str, records: list[tuple], case: Case, plan: Plan) -> pa.Table:
    """Rows of one of the standard tables, as columns."""
    names = ["seed", *COLUMNS[table], *(case.setup.metrics if table == "metrics" else ())]
    # `zip(*records)` would make an iterator for each row, which sets off the garbage collector.
    columns = dict(zip(names, (list(map(itemgetter(at), records)) for at in range(len(records[0]))), strict=True))
    if not case.setup.setting.sized:
        columns = {name: values for name, values in columns.items() if not name.startswith("bytes")}
    return pa.table(
        {name: _column(columns.get(name), kind, len(records)) for name, kind in _types(table, plan).items()}
    )


def _column(values: Any, kind: str, length: int) -> pa.Array:
    arrow_type = pa.type_for_alias(kind)
    return pa.nulls(length, arrow_type) if values is None else pa.array(values, arrow_type)


def _block(columns: dict[str, Any]) -> pa.Table:
    return pa.table(dict(zip(columns, np.broadcast_arrays(*map(np.atleast_1d, columns.values())), strict=True)))
