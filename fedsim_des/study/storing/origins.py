"""The files that tie a seed's model to the user's data: what became of each row, and how inputs were scaled."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy
from numpy.typing import NDArray

from fedsim_des.problems.instance import Instance, Provenance

_SPLITS = ("train", "validation", "test", "unused")


def origin_files(instance: Instance | None) -> dict[str, bytes]:
    """The content of each, under its kind and suffix."""
    if instance is None or instance.origin is None:
        return {}
    rows = pa.concat_tables(_rows(instance, instance.origin, source) for source in instance.origin.kept)
    sink = pa.BufferOutputStream()
    encodings = {"use_dictionary": ["source", "split", "client"], "column_encoding": {"row": "DELTA_BINARY_PACKED"}}
    pq.write_table(rows, sink, compression="zstd", write_page_checksum=True, **encodings)
    inputs = {"layout": instance.origin.layout._asdict(), "dtype": instance.train.x.dtype.name}
    about = {"inputs": json.dumps(inputs | {"features": instance.feature_names})}
    scaler = safetensors.numpy.save(instance.moments._asdict() if instance.moments else {}, about)
    return {"rows.parquet": sink.getvalue().to_pybytes(), "scaler.safetensors": scaler}


def _rows(instance: Instance, origin: Provenance, source: str) -> pa.Table:
    """Those of one of the data's own splits. Rows that were held out come from its training rows."""
    count, numbers = len(origin.kept[source]), np.flatnonzero(origin.kept[source])
    splits, clients = np.full(count, _SPLITS.index("unused"), np.int8), np.full(count, -1)
    for code, name in enumerate(_SPLITS[:-1]):
        if (split := getattr(instance, name)) and source == (name if name in origin.owners else "train"):
            splits[numbers[split.rows]] = code
            if name == "train":
                clients[numbers[split.rows]] = np.repeat(np.arange(len(instance.samples)), instance.samples)
            elif origin.members is not None and (owners := origin.owners[source]) is not None:
                clients[numbers[split.rows]] = _places(owners[split.rows], origin.members)
    return pa.table(
        {
            "source": pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), [source]),
            "row": np.arange(count),
            "split": pa.DictionaryArray.from_arrays(splits, list(_SPLITS)),
            "client": pa.array(clients, mask=clients < 0),
        }
    )


def _places(owners: NDArray, members: NDArray) -> NDArray:
    return np.where(np.isin(owners, members), np.searchsorted(members, owners), -1)
