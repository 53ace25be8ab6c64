"""`augment` is drawn anew for each minibatch, in training only, and alike on every path."""

import numpy as np
import pytest
import torch
from torch import nn

from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Descend, Gradient, Loss
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems.augmentations import CropFlip
from fedsim_des.problems.problem import Problem

RNG = np.random.default_rng(0)
X, Y = RNG.random((130, 1, 8, 8), np.float32), RNG.integers(3, size=130)


def noisy(x):
    return x.add_(torch.randn_like(x))


def smooth(input_shape, outputs):
    return nn.Sequential(nn.Flatten(), nn.Linear(64, 5), nn.GELU(), nn.Linear(5, outputs))


def prepared(augment, model="logistic", clients=12, data=(X, Y), **options):
    problem = Problem.model_validate({"data": data, "model": model, "augment": augment, "partition": "dirichlet"})
    instance = problem.instance(clients, 0)
    problem.check(instance)
    return Engine(problem, instance, **options), instance


@pytest.mark.parametrize("channels_last", [False, True])
def test_crop_flip_gives_every_shift_and_mirror_image_and_nothing_else(channels_last):
    image = RNG.random((3, 6, 5), np.float32)
    padded = np.pad(image, [(0, 0), (1, 1), (1, 1)])
    wanted = {padded[:, i : i + 6, j : j + 5][..., ::d].tobytes() for i in range(3) for j in range(3) for d in (1, -1)}
    x = np.stack([image.transpose(1, 2, 0) if channels_last else image] * 300)
    found = CropFlip(padding=1).apply(x, (), np.random.default_rng(0))
    assert {(each.transpose(2, 0, 1) if channels_last else each).tobytes() for each in found} == wanted


@pytest.mark.filterwarnings("ignore:some clients hold no")
@pytest.mark.parametrize("augment", ["crop_flip", noisy])
@pytest.mark.parametrize("model", ["logistic", {"kind": "cnn", "channels": [2], "hidden": 4}, smooth])
def test_every_path_meets_the_same_draws(augment, model):
    before, ends = X.copy(), []
    for own, options in [(augment, {}), (augment, {"reference": True, "threads": 2}), (None, {"reference": True})]:
        engine, instance = prepared(own, model, **options)
        start, _ = engine.initial(0)
        works = [Descend(start, 3, 0.1, 4), Descend(start, 2, 0.1, None), Descend(start, 5, 0.1, 4, epochs=True)]
        tasks = [Task(instance, 0, client, 1, work) for work in works for client in range(12)]
        ends.append(np.stack([result.x for result in engine.run(tasks)]))
    np.testing.assert_allclose(ends[0], ends[1], atol=1e-5)
    assert abs(ends[1] - ends[2]).max() > 1e-3
    assert np.array_equal(X, before)


def test_a_minibatch_in_pieces_is_changed_as_a_whole():
    gradients = []
    for piece in (4096, 50):
        engine, instance = prepared(noisy, clients=1, reference=True)
        engine.backends["reference"].piece = piece
        gradients += engine.run([Task(instance, 0, 0, 0, Gradient((engine.initial(0)[0],)))])[0].gradients
    np.testing.assert_allclose(*gradients, atol=1e-6)


def test_each_step_of_each_job_has_its_own_draw_and_scoring_has_none():
    draws = []

    def watched(x, rng):
        draws.append((rng.random(), torch.rand(1).item(), np.random.random()))  # noqa: NPY002
        return x * 0

    engine, instance = prepared(watched, clients=2)
    start, _ = engine.initial(0)
    draws.clear()
    engine.evaluate([(instance, start, None)], ["train_loss", "grad_norm"])
    engine.run([Task(instance, 0, 0, 0, Loss(start)), Task(instance, 0, 0, 0, Gradient((start,)), augmented=False)])
    assert not draws
    keys = [(0, 0, 0), (1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0)]
    results = engine.run([Task(instance, *key, Descend(start, 3, 0.1, None)) for key in keys])
    assert len(draws) == 15
    assert [len(set(column)) for column in zip(*draws, strict=True)] == [12] * 3
    assert not results[0].x[: 3 * 64].any()  # Inputs of zero move only the bias.


@pytest.mark.parametrize(
    ("augment", "data", "cause"),
    [("crop_flip", (X.reshape(130, -1), Y), "data.shape"), (lambda x: x[0], (X, Y), "the shape that it got")],
)
def test_what_cannot_work_is_refused(augment, data, cause):
    with pytest.raises(InputError, match=cause):
        prepared(augment, clients=1, data=data)


class Images(torch.utils.data.Dataset):
    def __init__(self, transform):
        self.transform, self.x = transform, torch.tensor(X)

    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return self.transform(self.x[index]), Y[index]


class Stream(torch.utils.data.IterableDataset):
    def __init__(self, transform):
        self.images = Images(transform)

    def __iter__(self):
        return (self.images[index] for index in torch.randperm(len(X)))


@pytest.mark.parametrize("form", [Images, Stream])
def test_a_dataset_with_a_random_transform_is_refused(form):
    rarely = lambda x: x.flip(-1) if torch.rand(1) < 0.03 else x  # noqa: E731
    for transform in (noisy, rarely, lambda x: x + RNG.random()):
        with pytest.raises(InputError, match=r"problem\.augment"):
            prepared(None, clients=1, data=form(transform))
    assert len(prepared(None, clients=1, data=form(lambda x: x * 2))[1].train.rows) == len(X)
