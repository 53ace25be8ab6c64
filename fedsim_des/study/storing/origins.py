"""The files that tie a seed's model to the user's data: what became of each row, and how inputs were scaled."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import safetensors.numpy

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
    moments = instance.moments._asdict() if instance.moments else {}
    scaler = safetensors.numpy.save({name: each for name, each in moments.items() if each is not None}, about)
    return {"rows.parquet": sink.getvalue().to_pybytes(), "scaler.safetensors": scaler}


def _rows(instance: Instance, origin: Provenance, source: str) -> pa.Table:
    """Those of one of the data's own splits. Rows that were held out come from its training rows."""
    count, numbers = len(origin.kept[source]), np.flatnonzero(origin.kept[source])
    splits, clients = np.full(count, _SPLITS.index("unused"), np.int8), np.full(count, -1)
    for code, name in enumerate(_SPLITS[:-1]):
        if (split := getattr(instance, name)) and source == (name if name in origin.kept else "train"):
            splits[numbers[split.rows]] = code
            clients[numbers[split.rows]] = instance.owners(name)
    return pa.table(
        {
            "source": pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), [source]),
            "row": np.arange(count),
            "split": pa.DictionaryArray.from_arrays(splits, list(_SPLITS)),
            "client": pa.array(clients, mask=clients < 0),
        }
    )
