"""Samples that are dicts, and modules that take keywords and return several things."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Gradient
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems.problem import Problem

RNG = np.random.default_rng(0)
INPUTS = {"ids": RNG.integers(9, size=(40, 5)), "mask": RNG.random((40, 5)) < 0.8, "age": RNG.random(40, np.float32)}
Y = RNG.integers(3, size=40)


class Items(torch.utils.data.Dataset):
    def __init__(self, item):
        self.item = item

    def __len__(self):
        return len(Y)

    def __getitem__(self, index):
        return self.item({name: values[index] for name, values in INPUTS.items()}, Y[index])


class Keywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(9, 4), nn.Linear(4, 3)

    def scores(self, ids, mask, age):
        return self.out(self.embed(ids).where(mask[..., None], 0).mean(1) * age[:, None])

    def forward(self, mask, ids, age=None):
        return self.scores(ids, mask, age), ids


class Whole(Keywords):
    def forward(self, batch):
        return {"hidden": batch["age"], "logits": self.scores(**batch)}


def prepared(data, model=Keywords, **keys):
    problem = Problem.model_validate({"data": data, "model": model, **keys})
    instance = problem.instance(8, 0)
    problem.check(instance)
    return problem, instance


@pytest.mark.parametrize(
    ("data", "model", "keys"),
    [
        ((INPUTS, Y), Keywords, {}),
        (INPUTS | {"label": Y}, Whole, {"loss": nn.CrossEntropyLoss()}),
        (Items(lambda x, y: x | {"labels": y}), Keywords, {"loss": lambda z, y: functional.cross_entropy(z[0], y)}),
        (Items(lambda x, y: (x, y)), Whole, {"augment": lambda x: dict(reversed(x.items()))}),
    ],
)
def test_gradients_and_scores_are_those_of_the_plain_module(data, model, keys):
    problem, instance = prepared(data, model, **keys)
    engine, plain = Engine(problem, instance), model()
    start, _ = engine.initial(0)
    plain.load_state_dict({name: torch.tensor(value) for name, value in engine.state_dict(start, None).items()})
    scores, y = plain.scores(**{name: torch.tensor(value) for name, value in INPUTS.items()}), torch.tensor(Y)
    for client, result in enumerate(engine.run([Task(instance, 0, each, 0, Gradient((start,))) for each in range(8)])):
        rows = instance.rows_of(client)
        parts = torch.autograd.grad(functional.cross_entropy(scores[rows], y[rows]), plain.parameters(), None, True)
        np.testing.assert_allclose(result.gradients[0], torch.cat([part.flatten() for part in parts]), atol=1e-6)
    (found,) = engine.evaluate([(instance, start, None)], ["train_accuracy"])
    assert found["train_accuracy"] == pytest.approx((scores.argmax(1) == y).float().mean())


def test_a_lone_input_suits_a_built_in_model():
    pixels = RNG.integers(256, size=(40, 4, 4), dtype=np.uint8)
    np.testing.assert_allclose(prepared({"image": pixels, "label": Y}, "mlp")[1].train.x, pixels / 255, rtol=1e-6)


@pytest.mark.parametrize(
    ("data", "model", "cause"),
    [
        ((INPUTS, Y), "mlp", "several inputs"),
        ({"kind": lambda: (INPUTS, Y), "standardize": True}, Keywords, "standardize"),
        ((INPUTS | {"ids": INPUTS["ids"] + 2**25}, Y), Keywords, "whole numbers of 'ids'"),
        ((INPUTS | {"index": Y}, Y), Keywords, "unexpected keyword argument 'index'"),
        (Items(lambda x, y: x), Keywords, "needs its label"),
        (Items(lambda x, y: ({"ids": x["ids"][y:]}, y)), Keywords, "pad sequences"),
        (lambda: [(INPUTS, Y), ({"ids": INPUTS["ids"]}, Y)], Keywords, "the same inputs"),
    ],
)
def test_what_cannot_work_is_refused(data, model, cause):
    with pytest.raises(InputError, match=cause):
        prepared(data, model)
