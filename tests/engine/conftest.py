"""Small instances, and a plain PyTorch loop that says what every result should be."""

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedsim_des.core.work import Adam, Descend, Gradient, Loss, Result
from fedsim_des.engine.accelerators import ACCELERATORS
from fedsim_des.engine.draws import dropout_seed, minibatches
from fedsim_des.problems.instance import Instance, Split


def make_instance(shape=(5,), outputs=3, task="classification", sizes=(30, 7, 1, 0, 90, 12), seed=0, dtype="float64"):
    """`task` may also be "tokens" (one label a sequence) or "sequence" (one a position)."""
    rng, sizes = np.random.default_rng(seed), np.array(sizes)
    count = sizes.sum() + 50
    x = rng.normal(size=(count, *shape)).astype(dtype)
    y = rng.integers(outputs, size=(count, *shape) if task == "sequence" else count)
    if task in ("tokens", "sequence"):
        x, task = rng.integers(outputs, size=(count, *shape)), "classification"
    elif task == "regression":
        y = rng.normal(size=(count, outputs)).astype(dtype)
    elif task == "quadratic":
        x[:, 0] = abs(x[:, 0])
    order = rng.permutation(count)
    shares = (sizes > 0) * rng.uniform(1, 2, len(sizes))
    test, validation, train = (Split(x, y, rows) for rows in np.split(order, [30, 50]))
    return Instance(train, np.cumsum([0, *sizes]), shares / shares.sum(), task, outputs, test, validation)


class Bowl(torch.nn.Module):
    def __init__(self, size):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(size))

    def forward(self, x):
        return (x[:, 0] * (self.weight - x[:, 1]) ** 2).sum(1) / 2


class PlainLoop:
    """One module, `backward` and `torch.optim`."""

    def __init__(self, objective, instance, vector, buffers):
        self.objective, self.instance = objective, instance
        quadratic = instance.task == "quadratic"
        self.module = Bowl(len(vector)).double() if quadratic else objective.module(instance)
        self.flatten = objective.model.flat_input and not quadratic
        self.parameters = [p for p in self.module.parameters() if p.requires_grad]
        vector_to_parameters(torch.tensor(vector), self.parameters)
        start = 0
        for buffer in self.module.buffers() if buffers is not None else ():
            buffer.copy_(torch.tensor(buffers[start : (start := start + buffer.numel())]).view(buffer.shape))

    def outputs(self, rows):
        x = torch.tensor(self.instance.train.x[rows])
        return self.module(x.flatten(1) if self.flatten else x)

    def losses(self, rows):
        if not len(rows):
            return torch.zeros(0)
        z, y = self.outputs(rows), torch.tensor(self.instance.train.y[rows])
        if self.objective.loss:
            return self.objective.loss(z, y)
        if self.instance.task == "quadratic":
            return z
        if self.instance.task == "regression":
            return ((z - y) ** 2).mean(1)
        if y.ndim == 2:
            return functional.cross_entropy(z.mT, y, reduction="none").mean(1)
        if z.shape[1] == 1:
            return functional.softplus(z[:, 0] * (1 - 2 * y), threshold=700)
        return functional.cross_entropy(z, y, reduction="none")

    def regulariser(self):
        w, penalty = parameters_to_vector(self.parameters), self.objective.penalty
        value = self.objective.l2 / 2 * (w @ w)
        if penalty and penalty.kind == "log_sum":
            return value + torch.log(1 + penalty.alpha * w.abs()).sum()
        return value + (penalty.alpha * (w**2 / (1 + w**2)).sum() if penalty else 0)

    def gradient(self, rows, weights=None):
        losses = self.losses(rows)
        total = losses.sum() / max(len(rows), 1) if weights is None else losses @ torch.tensor(weights)
        gradients = torch.autograd.grad(total + self.regulariser(), self.parameters)
        return torch.cat([g.flatten() for g in gradients]).numpy(), losses.detach().double().numpy()

    def vector(self):
        return parameters_to_vector(self.parameters).detach().numpy().copy()

    def buffers(self):
        return torch.cat([b.flatten().double() for b in self.module.buffers()]).numpy()

    def step(self, optimizer, bracket, clip):
        parts = torch.tensor(bracket).split([p.numel() for p in self.parameters])
        for parameter, part in zip(self.parameters, parts, strict=True):
            parameter.grad = part.view(parameter.shape)
        if clip:
            torch.nn.utils.clip_grad_norm_(self.parameters, clip)
        optimizer.step()


def _statistics(result, wanted, losses, gradients):
    losses = np.concatenate([[], *losses])
    values = {
        "loss": losses.sum() / max(len(losses), 1),
        "squared_loss": (losses**2).sum() / max(len(losses), 1),
        "grad_norm": np.sqrt(sum(g @ g for g in gradients) / max(len(gradients), 1)),
    }
    for name in wanted:
        setattr(result, name, values[name])
    return result


def _optimizer(parameters, work):
    options = work.optimizer
    if options is None:
        return torch.optim.SGD(parameters, work.lr)
    if isinstance(options, Adam):
        return torch.optim.Adam(parameters, work.lr, options.betas, options.eps, options.weight_decay)
    return torch.optim.SGD(parameters, work.lr, options.momentum, weight_decay=options.weight_decay)


def plain_result(objective, task):
    def begin(vector):
        loop = PlainLoop(objective, task.instance, vector, task.buffers)
        torch.manual_seed(dropout_seed(task))
        return loop

    work, batches = task.work, minibatches(task)
    if isinstance(work, Loss):
        loop = begin(work.point)
        loop.module.eval()
        return _statistics(Result(), ["loss"], [loop.losses(batches[0]).detach().numpy()], [])
    if isinstance(work, Gradient):
        gradients, losses = zip(*(begin(point).gradient(batches[0]) for point in work.points), strict=True)
        first = begin(work.points[0])
        for layer in first.module.modules():
            layer.momentum = 1.0
        first.losses(batches[0])
        result = Result(gradients=gradients, buffers=None if task.buffers is None else first.buffers())
        return _statistics(result, work.statistics, losses[:1], gradients[:1])
    assert isinstance(work, Descend)
    result, shift = Result(), 0 if work.shift is None else work.shift
    if work.recentre is not None or work.gradient_at_start:
        exact, _ = begin(work.start).gradient(task.instance.rows_of(task.client))
        result.gradients = (exact,) * work.gradient_at_start
        shift = shift + (0 if work.recentre is None else work.damping * (work.recentre - exact))
    loop, seen = begin(work.start), []
    optimizer = _optimizer(loop.parameters, work)
    for rows in batches:
        gradient, losses = loop.gradient(rows)
        bracket = gradient + shift + work.prox * (loop.vector() - (work.start if work.anchor is None else work.anchor))
        seen.append((losses, gradient, np.linalg.norm(bracket), loop.vector()))
        loop.step(optimizer, bracket, work.optimizer and work.optimizer.clip)
    result.x = min(seen[1:] or seen, key=lambda entry: entry[2])[3] if work.best else loop.vector()
    if task.buffers is not None:
        result.buffers = loop.buffers()
    return _statistics(result, work.statistics, [entry[0] for entry in seen], [entry[1] for entry in seen])


def assert_same(found, expected, tolerance=1e-9):
    for name in Result.__slots__:
        a, b = getattr(found, name), getattr(expected, name)
        assert (a is None) == (b is None), name
        if a is not None:
            np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance, err_msg=name)


def assert_first_backend(engine, ending):
    """Accelerators are optional, so nothing is expected of one that is not listed."""
    if expected := [name for name in (*ACCELERATORS, "reference") if name.endswith(ending)]:
        assert next(iter(engine.backends)) in expected


@pytest.fixture(scope="session")
def kit():
    """The helpers above, since test folders are not importable."""
    helpers = make_instance, PlainLoop, plain_result, assert_same, assert_first_backend
    return type("Kit", (), {f.__name__: staticmethod(f) for f in helpers})
