import numpy as np
import pytest

from fedsim_des.core.errors import InputError
from fedsim_des.problems.problem import Problem


@pytest.fixture(scope="session")
def load():
    """An instance of some data, by default in file order with as many clients as the data names, or one."""

    def instance(data, clients=None, seed=0, **options):
        problem = Problem(data=data, **options)
        named = problem.natural_clients()
        if not named and not clients:
            problem = Problem(data=data, **{"partition": "contiguous", **options})
        return problem.instance(clients or named or 1, seed)

    return instance


@pytest.fixture(scope="session")
def refused(load):
    """The error with which some data is refused, whose message must match."""

    def error(match, data, *arguments, **options):
        with pytest.raises(InputError, match=match) as caught:
            load(data, *arguments, **options)
        return caught.value

    return error


@pytest.fixture
def npz(tmp_path):
    def save(**arrays):
        np.savez(tmp_path / "data.npz", **arrays)
        return {"kind": "npz", "path": tmp_path / "data.npz"}

    return save
