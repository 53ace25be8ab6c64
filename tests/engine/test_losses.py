"""Padding, probabilities and torch's losses, against the same loss as written in a plain loop."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Descend, Gradient, Loss
from fedsim_des.engine.draws import minibatches
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import BY_ROW, Task
from fedsim_des.problems.describe import describe
from fedsim_des.problems.problem import Problem

WEIGHT = torch.tensor([0.2, 1.0, 3.0, 0.5])
SIZES = [9, 8, 3, 9, 8, 9, 7, 1, 9]


def data(kind, pad=None):
    """The third client's labels are all padding."""
    rng, count = np.random.default_rng(0), sum(SIZES) + 30
    x = rng.integers(4, size=(count, 6)) if kind in ("tags", "binary tags") else rng.normal(size=(count, 6))
    y = {
        "classes": rng.integers(4, size=count),
        "binary": rng.integers(2, size=count),
        "tags": rng.integers(4, size=(count, 6)),
        "binary tags": rng.integers(2, size=(count, 6)),
        "values": rng.random((count, 4)),
    }[kind]
    if pad is not None:
        y[rng.random(y.shape) < rng.random((count,) + (1,) * (y.ndim - 1)) * 0.7] = pad
        y[17:20] = pad
    client = np.arange(len(SIZES)).repeat(SIZES)
    return {"x": x[:-30], "y": y[:-30], "client": client, "x_test": x[-30:], "y_test": y[-30:]}


def dense(outputs, *last):
    return lambda: nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, outputs), *last)


def tagger(outputs, *last):
    return lambda: nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, outputs), *last)


def flat(loss, **options):
    return lambda z, y: loss(z.reshape(y.numel(), -1), y.flatten(), **options)


def binary(loss, **options):
    return lambda z, y: loss(z.reshape(y.shape)[y >= 0], y[y >= 0].to(z), **options)


def shifted(z, y):
    return F.cross_entropy(z[:, :-1].mT, y[:, 1:])


def by_hand(p, y):
    return -torch.where(y == 1, p[:, 0], 1 - p[:, 0]).log()


class Focal(nn.Module):
    reduction = "mean"

    def forward(self, z, y):
        values = F.cross_entropy(z, y, reduction="none") ** 2
        return values.mean() if self.reduction == "mean" else values


ce, w64 = F.cross_entropy, WEIGHT.double()
bce, logit_bce = F.binary_cross_entropy, F.binary_cross_entropy_with_logits
CASES = {
    # The data and its padding, the model, the loss, what plain torch computes if not that loss, and the backend.
    "padded tags": ("tags", -100, tagger(4), None, flat(ce), "mapped"),
    "padded binary tags": ("binary tags", -100, tagger(1), None, binary(logit_bce), "mapped"),
    "unlabelled rows": ("classes", -100, "mlp", None, ce, "fused"),
    "unlabelled binary rows": ("binary", -100, "binary_logistic", None, binary(logit_bce), "fused"),
    "log-softmax": ("classes", -100, dense(4, nn.LogSoftmax(1)), None, F.nll_loss, "mapped"),
    "weight": ("classes", None, dense(4), nn.CrossEntropyLoss(WEIGHT), partial(ce, weight=w64), "fused"),
    "smoothing": (
        *("tags", 0, tagger(4), nn.CrossEntropyLoss(WEIGHT, ignore_index=0, label_smoothing=0.2)),
        *(flat(ce, weight=w64, ignore_index=0, label_smoothing=0.2), "mapped"),
    ),
    "ignored class": ("classes", 1, dense(4), nn.CrossEntropyLoss(ignore_index=1), None, "fused"),
    "ignored 255": ("classes", 255, dense(4), partial(ce, ignore_index=255), None, "fused"),
    "wrapped": ("tags", -1, tagger(4), flat(ce, ignore_index=-1, weight=w64), None, "mapped"),
    "unreduced": ("tags", -100, tagger(4), flat(ce, reduction="none"), flat(ce), "mapped"),
    "sum": ("tags", -100, tagger(4), nn.CrossEntropyLoss(reduction="sum"), flat(ce, reduction="sum"), "mapped"),
    "nll": ("classes", -100, dense(4, nn.LogSoftmax(1)), nn.NLLLoss(w64), None, "mapped"),
    "softmax": ("classes", None, dense(4, nn.Softmax(1)), lambda p, y: F.nll_loss(p.log(), y), None, "mapped"),
    "bce": ("binary", None, dense(1, nn.Sigmoid()), nn.BCELoss(), binary(bce), "mapped"),
    "padded bce": ("binary tags", -100, tagger(1, nn.Sigmoid()), nn.BCELoss(), binary(bce), "mapped"),
    "wrapped bce": (
        *("binary tags", -100, tagger(1), lambda z, y: logit_bce(z[..., 0], y.to(z)), binary(logit_bce), "mapped"),
    ),
    "masked bce": ("binary", -100, dense(1), binary(logit_bce), None, "fused"),
    "by hand": ("binary", None, dense(1, nn.Sigmoid()), by_hand, lambda p, y: by_hand(p, y).mean(), "mapped"),
    "pos_weight": (
        *("binary", -100, dense(1), nn.BCEWithLogitsLoss(pos_weight=WEIGHT[2:3])),
        *(binary(logit_bce, pos_weight=w64[2:3]), "fused"),
    ),
    "squared labels": ("binary", None, dense(1), nn.MSELoss(), binary(F.mse_loss), "fused"),
    "l1": ("values", None, dense(4), F.l1_loss, None, "fused"),
    "huber sum": ("values", None, dense(4), nn.HuberLoss("sum", 0.3), None, "fused"),
    "kl": ("values", None, dense(4, nn.LogSoftmax(1)), nn.KLDivLoss(reduction="batchmean"), None, "shortcuts"),
    "soft labels": ("values", None, dense(4), nn.CrossEntropyLoss(w64), None, "fused"),
    "own reduction": ("classes", None, dense(4), Focal(), None, "fused"),
    "root": ("values", None, dense(4), lambda z, y: F.mse_loss(z, y).sqrt(), None, "shortcuts"),
    "shifted": ("tags", -100, tagger(4), shifted, None, "shortcuts"),
    "hand mask": ("tags", 0, tagger(4), lambda z, y: ce(z[y != 0], y[y != 0]), None, "shortcuts"),
    "flattened": ("tags", -100, tagger(4, nn.Flatten(0, 1)), nn.CrossEntropyLoss(), flat(ce), "mapped"),
    "flattened, halved": (
        "tags",
        -100,
        tagger(4, nn.Flatten(0, 1)),
        lambda z, y: flat(ce)(z, y) / 2,
        None,
        "shortcuts",
    ),
    "masked": ("tags", -100, tagger(4), lambda z, y: ce(z[y >= 0], y[y >= 0]), None, "shortcuts"),
}


class Plain:
    def __init__(self, problem, instance, loss, pad):
        self.module, self.instance, self.loss, self.pad = problem.module(instance), instance, loss, pad

    def at(self, vector, rows, split="train"):
        """The loss and its gradient. Torch's mean of nothing is not a number; here it is 0."""
        vector_to_parameters(torch.tensor(vector), parameters := list(self.module.parameters()))
        split = getattr(self.instance, split)
        self.z, self.y = self.module(torch.tensor(split.x[rows])), torch.tensor(split.y[rows])
        if self.pad is not None and (self.y == self.pad).all():
            return 0.0, 0 * vector
        value = self.loss(self.z, self.y)
        return value.item(), parameters_to_vector(torch.autograd.grad(value, parameters)).numpy()

    def accuracy(self, threshold):
        guesses = self.z[..., 0] > threshold if self.z.shape[-1] == 1 else self.z.argmax(-1)
        return (
            (guesses.reshape(self.y.shape) == self.y)[self.y != (-100 if self.pad is None else self.pad)]
            .double()
            .mean()
            .item()
        )


@pytest.mark.parametrize(("device", "reference"), [("cpu", False), ("cpu", True), ("cpu:0", False)])
@pytest.mark.parametrize("name", CASES)
def test_gradients_and_scores_are_torchs(kit, name, device, reference):
    kind, pad, model, loss, written, backend = CASES[name]
    problem = Problem(data=data(kind, pad), model=model, loss=loss, dtype="float64", test_clients="all")
    instance = problem.instance(len(SIZES), 0)
    problem.check(instance)
    assert describe(instance)
    assert instance.outputs == (2 if "binary" in kind else 4)
    np.testing.assert_array_equal(instance.train.y, data(kind, pad)["y"])
    engine, plain = (
        Engine(problem, instance, device, reference=reference),
        Plain(problem, instance, written or loss, pad),
    )
    kit.assert_first_backend(engine, "reference" if reference else backend)
    start = np.random.default_rng(1).normal(size=engine.size) / (20 if model == "mlp" else 1)
    close = partial(np.testing.assert_allclose, rtol=1e-6, atol=1e-8)

    clients = range(len(SIZES))
    tasks = [Task(instance, 0, client, 0, Descend(start, 3, 0.1, 4)) for client in clients]
    for task, found in zip(tasks, engine.run(tasks), strict=True):
        vector = start
        for rows in minibatches(task):
            vector = vector - 0.1 * plain.at(vector, rows)[1]
        close(found.x, vector)
    losses, gradients = zip(*(plain.at(start, instance.rows_of(client)) for client in clients), strict=True)
    close([r.gradients[0] for r in engine.run([replace(t, work=Gradient((start,))) for t in tasks])], gradients)
    if "sum" not in name:
        close([result.loss for result in engine.run([replace(t, work=Loss(start)) for t in tasks])], losses)

    names = problem.metric_names(instance)
    by_row = [metric + BY_ROW for metric in names if metric.startswith(("train", "test"))]
    (scores,) = engine.evaluate([(instance, start, None)], names + by_row)
    close(scores["objective"], instance.shares @ losses)
    close(scores["grad_norm"], np.linalg.norm(instance.shares @ gradients))
    for split in ("train", "test"):
        close(scores[f"{split}_loss"], plain.at(start, getattr(instance, split).rows, split)[0])
        if kind != "values":
            threshold = 0.5 if name in ("bce", "padded bce", "by hand", "squared labels") else 0
            close(scores[f"{split}_accuracy"], plain.accuracy(threshold))
    for metric in by_row:
        if "loss" in metric and ((backend == "shortcuts" and name != "kl") or "sum" in name):
            assert scores[metric] is None
        else:
            values, weights = scores[metric]
            close([weights @ values, weights.sum()], [scores[metric.removesuffix(BY_ROW)], 1])


def test_the_compiled_loop_is_not_given_padding():
    problem = Problem(data=data("classes", -100))
    instance = problem.instance(len(SIZES), 0)
    tasks = [Task(instance, 0, client, 0, Descend(np.ones(28, "f"), 3, 0.1, 4)) for client in range(3)]
    found, expected = (Engine(problem, instance, reference=each).run(tasks) for each in (False, True))
    np.testing.assert_allclose([result.x for result in found], [result.x for result in expected], rtol=1e-5)


def test_equal_weights_give_the_mean_of_the_clients_own_scores():
    hits = {"hits": lambda z, y: z.argmax(-1) == y}
    problem = Problem(data=data("tags", -100), model=tagger(4), weights="equal", dtype="float64", metrics=hits)
    instance = problem.instance(len(SIZES), 0)
    engine, plain, own = Engine(problem, instance), Plain(problem, instance, flat(ce), -100), []
    start, _ = engine.initial(0)
    for client in (0, 1, *range(3, len(SIZES))):
        own.append((plain.at(start, instance.rows_of(client))[0], plain.accuracy(0)))
    (scores,) = engine.evaluate([(instance, start, None)], problem.metric_names(instance))
    np.testing.assert_allclose([scores["train_loss"], scores["train_accuracy"]], np.mean(own, 0))
    assert scores["test_hits"] == pytest.approx(scores["test_accuracy"])


def test_statistics_count_the_real_positions():
    problem = Problem(data=data("tags", -100), model=tagger(4), dtype="float64")
    instance = problem.instance(len(SIZES), 0)
    engine, plain = Engine(problem, instance), Plain(problem, instance, flat(ce), -100)
    start, rows = engine.initial(0)[0], instance.rows_of(0)
    (found,) = engine.run([Task(instance, 0, 0, 0, Gradient((start,), statistics=frozenset({"squared_loss"})))])
    squares = [plain.at(start, [row])[0] ** 2 for row in rows]
    assert found.squared_loss == pytest.approx(np.average(squares, weights=(instance.train.y[rows] >= 0).sum(1)))


def test_other_labels_are_numbered_as_without_padding():
    arrays = {"x": np.eye(4), "y": np.array([7, -100, 3, 7])}
    instance = Problem(data=arrays).instance(1, 0)
    assert (instance.train.y.tolist(), instance.class_names) == ([1, -100, 0, 1], [3, 7])


@pytest.mark.parametrize(
    ("kind", "pad", "model", "loss", "message"),
    [
        ("binary", None, dense(1, nn.Sigmoid(), nn.Flatten(0)), None, "ends in a sigmoid.*BCELoss"),
        ("classes", None, dense(4, nn.Sigmoid()), None, "ends in a sigmoid"),
        ("tags", None, tagger(4, nn.Softmax(-1)), None, "ends in a softmax"),
        ("classes", None, dense(3), None, "needs 4 outputs"),
        ("classes", None, dense(8, nn.Unflatten(1, (2, 4))), None, r"\(samples, classes\)"),
        ("tags", None, tagger(4, nn.Flatten()), None, r"\(samples, 6, classes\)"),
        ("tags", -1, tagger(5), None, "labelled -1. If that is padding"),
        ("binary", None, "binary_logistic", nn.BCELoss(), "between 0 and 1"),
        ("binary", None, dense(1), lambda z, y: (z - y).square().mean(), "every sample with every other"),
        ("classes", None, dense(3), nn.CrossEntropyLoss(), "Target 3 is out of bounds"),
    ],
)
def test_outputs_that_do_not_suit_the_loss_are_named(kind, pad, model, loss, message):
    problem = Problem(data=data(kind, pad), model=model, loss=loss)
    with pytest.raises(InputError, match=message):
        problem.check(problem.instance(len(SIZES), 0))
