"""Evaluations as TensorBoard's event files, with a folder for each run."""

import re
import time
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa

from fedsim_des.core.errors import InputError
from fedsim_des.study.planning.plan import Case


def check_installed() -> None:
    if not find_spec("tensorboardX"):
        raise InputError("writing for TensorBoard needs an extra: pip install 'fedsim-des[tensorboard]'")


class Events:
    """Starts empty, as a resume or a larger budget replaces rows, and is then given all rows of `metrics` in order."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, f"events.out.tfevents.{int(time.time())}.fedsim-des"
        for file in path.glob("**/events.out.tfevents.*.fedsim-des"):
            file.unlink()

    def add(self, case: Case, rows: pa.Table) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.record_writer import masked_crc32c

        records: dict[int, list[bytes]] = {}
        for row in rows.to_pylist():
            # A step is a whole number, and the wall time is the simulated one.
            axes = ("by_simulated_ms", round(1000 * (row["time"] or 0)), "round"), ("by_round", row["round"], "time")
            for axis, step, other in axes[1:] if case.method.is_baseline else axes:
                names = [name for name in (*case.setup.metrics, other) if row[name] is not None]
                values = [{"tag": f"{axis}/{name}", "simple_value": row[name]} for name in names]
                event = Event(wall_time=row["time"], step=step, summary={"value": values}).SerializeToString()
                # The library's own writers cannot append, and a study has too many runs to keep a file open for each.
                for piece in (len(event).to_bytes(8, "little"), event):
                    records.setdefault(row["seed"], []).append(piece + masked_crc32c(piece).to_bytes(4, "little"))
        for seed, pieces in records.items():
            (folder := self.path / _folder_name(case) / f"seed-{seed}").mkdir(parents=True, exist_ok=True)
            with (folder / self.name).open("ab") as file:
                file.write(b"".join(pieces))


def _folder_name(case: Case) -> str:
    """Names that had to be changed for a path are kept apart by the case's id."""
    name = ",".join([case.name, *(f"{key}={value}" for key, value in case.setup.values.items())])
    safe = re.sub(r"^\.|[^\w.,=-]", "_", name, flags=re.ASCII)[:120]
    return name if safe == name else f"{safe}-{case.id}"
