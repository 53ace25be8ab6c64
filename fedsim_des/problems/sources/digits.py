"""The small image set that comes with scikit-learn, so needs no download."""

from importlib.metadata import distribution
from pathlib import Path
from typing import ClassVar

import numpy as np

from fedsim_des.problems.dataset import Raw, Samples
from fedsim_des.problems.sources.base import Stored


class Digits(Stored, kind="digits"):
    """1,797 handwritten digits of 8 x 8 pixels (Alpaydin and Kaynak, UCI), as 64 features in [0, 1]."""

    default_test_fraction: ClassVar[float] = 0.2

    def paths(self) -> list[Path]:
        # Importing scikit-learn would take longer than all the rest of a check.
        return [Path(str(distribution("scikit-learn").locate_file("sklearn/datasets/data/digits.csv.gz")))]

    def read(self) -> Raw:
        table = np.loadtxt(self.paths()[0], delimiter=",")
        return Raw(Samples(table[:, :-1] / 16, table[:, -1].astype(np.int64)))
