"""The partitioners of `flwr-datasets`, so that a study deals its rows as a Flower app does."""

import inspect
import os
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.usercode import check_keywords, keyed_globals
from fedsim_des.problems.counting import Ints
from fedsim_des.problems.dataset import Dataset
from fedsim_des.problems.hub import using
from fedsim_des.problems.partitions import KEY, UNUSED, Partition


class FlowerPartition(Partition, kind="flwr_datasets"):
    """A partitioner of `flwr-datasets`. It sees the columns `label`, and `client` if the data names clients."""

    leaves_rows = True

    partitioner: str = "IidPartitioner"
    """The name of its class, such as `DirichletPartitioner`."""
    options: dict[str, Any] = {}  # noqa: RUF012
    """Its arguments. `num_partitions`, `partition_by` and `seed` are by default `clients`, `label` and the run's."""

    def owners(self, data: Dataset, rows: Ints, clients: int, rng: np.random.Generator) -> Ints:
        kind, seed = self._class(), int(rng.integers(2**31))
        parameters = inspect.signature(kind).parameters
        try:
            check_keywords(self.options, parameters, f"option of {self.partitioner}:")
        except InputError as error:
            raise InputError(str(error), (*KEY, "options", *error.key)) from None
        defaults = {"num_partitions": clients, "partition_by": "label", "seed": seed}
        options = {key: value for key, value in defaults.items() if key in parameters} | self.options
        # Some cut the rows in the order given, which Flower shuffles first.
        order = rng.permutation(len(rows))
        columns = {"label": data.train.y[rows[order]].squeeze(), "row": order}
        columns |= {} if data.train.client is None else {"client": data.train.client[rows[order]]}
        with using("datasets", f"deal the rows with {self.partitioner}", KEY) as datasets, keyed_globals(seed):
            partitioner = kind(**options)
            partitioner.dataset = datasets.Dataset.from_dict(columns)
            if (count := partitioner.num_partitions) != clients:
                raise ValueError(f"it makes {count:,} partitions, and `clients` is {clients:,}")
            dealt = [partitioner.load_partition(client)[:]["row"] for client in range(clients)]
        owners, places = np.full(len(rows), UNUSED), np.concatenate(dealt).astype(np.int64)
        owners[places] = np.repeat(np.arange(clients), list(map(len, dealt)))
        if (owners != UNUSED).sum() < len(places):
            raise InputError(f"{self.partitioner} gives some rows to several clients, and a row can have only one", KEY)
        return owners

    def _class(self) -> Any:
        if find_spec("flwr_datasets") is None:
            raise InputError("this needs an extra: pip install 'fedsim-des[flwr-datasets]'", KEY)
        os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
        with using("datasets", "import flwr_datasets", KEY):
            module = import_module("flwr_datasets.partitioner")
        if self.partitioner not in (names := set(module.__all__) - {"Partitioner"}):
            raise InputError(unknown("partitioner", self.partitioner, names), (*KEY, "partitioner"))
        return getattr(module, self.partitioner)
