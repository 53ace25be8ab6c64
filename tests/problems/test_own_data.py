import cloudpickle
import numpy as np
import pytest
import torch
from pydantic import ValidationError
from torch.utils.data import IterableDataset, Subset, TensorDataset

from fedsim_des.core.errors import InputWarning
from fedsim_des.core.options import plain
from fedsim_des.problems.problem import Problem

X, Y = torch.arange(8.0).reshape(4, 2), torch.tensor([0, 1, 1, 0])
WHOLE = TensorDataset(X, Y)


class Streamed(IterableDataset):
    def __iter__(self):
        return zip(X, Y.tolist(), strict=True)


@pytest.mark.parametrize(
    "data",
    [WHOLE, Subset(WHOLE, range(4)), Streamed, (X, Y), lambda: {"x": X.numpy(), "y": Y}, lambda: {"train": WHOLE}],
)
def test_pooled_forms(load, data):
    instance = load(data)
    assert (instance.train.x.tolist(), instance.train.y.tolist()) == (X.tolist(), Y.tolist())
    assert Problem(data=data).natural_clients() is None


def test_per_client_forms_keep_their_order_and_empty_clients(load):
    with pytest.warns(InputWarning):
        instance = load(lambda: [(X[:3], Y[:3]), ([], []), Subset(WHOLE, [3])])
    assert (instance.samples.tolist(), instance.train.x.tolist()) == ([3, 0, 1], X.tolist())
    train = {"oslo": (X[:1], ["a"]), "lyon": {"x": X[1:3], "y": ["b", "a"]}}
    instance = load(lambda: {"train": train, "test": {"rome": (X[:1], ["a"]), "lyon": (X[3:], ["b"])}})
    assert (instance.client_names, instance.samples.tolist()) == (["oslo", "lyon"], [1, 2])
    assert instance.test.x[instance.test.rows].tolist() == [[6, 7]]


def test_a_function_may_yield_its_clients(load):
    def clients():
        yield X[:3], Y[:3]
        yield Subset(WHOLE, [3])

    for data in (clients, lambda: {"train": clients(), "test": clients()}):
        instance = load(data)
        assert (instance.samples.tolist(), instance.train.x.tolist()) == ([3, 1], X.tolist())
    assert instance.test.x.tolist() == X.tolist()
    with pytest.raises(ValidationError, match="read only once"):
        Problem(data=clients())


def test_which_sources_give_each_seed_its_own_arrays():
    shared = ["digits", lambda: (X, Y), lambda clients: [(X, Y)] * clients]
    own = ["synthetic", {"kind": "digits", "standardize": True}, lambda seed: (X + seed, Y)]
    for data in shared + own:
        problem = Problem(data=data)
        first, second = (problem.instance(2, seed).train.x for seed in (0, 1))
        assert problem.data.per_seed == (data in own) == (first is not second)


def test_tokens_keep_their_numbers(load):
    text = np.array([[5, 2, 9, 2], [2, 9, 5, 7]], dtype=np.int32)
    instance = load(
        (text[:, :-1], text[:, 1:]), model=lambda input_shape, outputs: torch.nn.Embedding(outputs, outputs)
    )
    assert (instance.train.x.dtype, instance.outputs) == (np.int64, 10)
    assert instance.train.y.tolist() == text[:, 1:].tolist()


def test_code_is_called_once_unless_it_takes_the_seed():
    calls = []

    def fixed():
        calls.append(None)
        return X, Y

    def drawn(clients, seed):
        return [(X + seed, Y)] * clients

    problem = Problem(data=fixed)
    assert problem.instance(2, 0).train.x is problem.instance(2, 1).train.x
    Problem(data=fixed).instance(2, 0)
    assert len(calls) == 2
    problem = Problem(data=drawn)
    assert problem.natural_clients() is None
    assert [problem.instance(3, seed).train.x[0, 0] for seed in (0, 5)] == [0, 5]
    assert problem.instance(3, 0).samples.tolist() == [4, 4, 4]


def test_global_generators_are_seeded_and_put_back(load):
    def noisy():
        return torch.randn(4, 2) + torch.tensor(np.random.rand(4, 2)), Y  # noqa: NPY002

    first = load(noisy).train.x
    torch.rand(1), np.random.rand()  # noqa: NPY002
    state = torch.get_rng_state()
    assert np.array_equal(load(noisy).train.x, first)
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("name", ["sites", "READY"])
def test_code_in_a_file_travels_to_workers(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "rows.txt").write_text("1 2 3 4")
    (tmp_path / "mine.py").write_text(
        "import numpy as np\n"
        "def sites(path, scale=1): return [(np.loadtxt(path) * scale, [0, 1, 0, 1])] * 2\n"
        "READY = sites('rows.txt', 10)\n"
    )
    options = {"path": "rows.txt", "scale": 10} if name == "sites" else {}
    problem = Problem(data={"kind": f"mine.py:{name}", "samples": 6, **options})
    assert Problem.model_validate(plain(problem)) == problem
    assert problem.data.files() == [tmp_path / "rows.txt"] * (name == "sites")
    sent = cloudpickle.dumps(problem.model_copy(update={"data": problem.data.preloaded()}))
    for path in ("rows.txt", "mine.py"):
        (tmp_path / path).unlink()
    instance = cloudpickle.loads(sent).instance(2, 0)
    assert (instance.train.x[:4, 0].tolist(), instance.samples.tolist()) == ([10, 20, 30, 40], [3, 3])


def test_a_misspelt_option_is_refused():
    with pytest.raises(ValidationError, match="Did you mean 'scale'"):
        Problem(data={"kind": lambda scale=1: (X, Y), "scael": 2})


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (lambda: None, "of type NoneType"),
        (lambda: (WHOLE, WHOLE), "a tuple must be a pair of arrays"),
        (lambda: [(X, Y), (X, Y[:3])], "client 1 needs one y for each row"),
        (lambda: [(X, Y), (X[:, :1], Y)], "one shape and type"),
        (lambda: {"train": WHOLE, "tets": WHOLE}, "Did you mean 'test'"),
        (lambda: 1 / 0, "failed: ZeroDivisionError"),
    ],
)
def test_bad_results(refused, code, message):
    assert refused(message, code).key == ("problem", "data")


@pytest.mark.parametrize(
    ("loss", "labels", "task"),
    [
        (torch.nn.MSELoss(), [4, 9, 16], "regression"),
        (torch.nn.L1Loss, [-1, 1], "regression"),
        (lambda z, y: (z.flatten() - y.flatten()) ** 2, [0, 1, 2], "regression"),
        (torch.nn.MSELoss(), [0, 1], "classification"),
        (torch.nn.BCEWithLogitsLoss(), [1, 2], "classification"),
    ],
)
def test_whole_numbers_under_a_loss_of_amounts_are_not_renumbered(load, loss, labels, task):
    y = np.resize(labels, 12)
    instance = load((np.eye(12), y), model=torch.nn.Linear(12, 1), loss=loss)
    assert instance.task == task
    assert instance.train.y.ravel().tolist() == (y if task == "regression" else y - y.min()).tolist()


def test_the_soft_margin_loss_gets_its_signs():
    y, z = torch.tensor([-1, 1] * 6), torch.linspace(-2, 2, 12)
    problem = Problem(data=(np.eye(12), y), model=torch.nn.Linear(12, 1), loss=torch.nn.SoftMarginLoss())
    criterion = problem.criterion(instance := problem.instance(1, 0))
    found = criterion(z[:, None], torch.from_numpy(instance.train.y)).mean()
    assert (found, criterion.threshold) == (pytest.approx(problem.loss(z, y)), 0)
