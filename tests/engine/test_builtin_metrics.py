"""Built-in metrics and several labels to a row, from the scenario to the reported numbers."""

import numpy as np
import pytest
import torch
from scipy.special import softmax
from sklearn import metrics as sk

import fedsim_des as fd
from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Descend
from fedsim_des.engine.engine import Engine
from fedsim_des.engine.task import Task
from fedsim_des.problems.problem import Problem
from fedsim_des.world.attacks import LabelFlip

RNG = np.random.default_rng(0)
X = RNG.normal(size=(200, 4))
NOISY = X[:, :3] + RNG.normal(size=(200, 3))
CLASSES, LABELS = NOISY.argmax(1), NOISY > [0, 1, 1.5]


def scored(y, names, reference=False, **options):
    """The engine's scores of a random model, that model's outputs, and the instance."""
    problem = Problem(data=(X, y), test_fraction=0.3, dtype="float64", **options)
    problem.check(instance := problem.instance(3, 0))
    engine = Engine(problem, instance, reference=reference)
    vector, module = RNG.normal(size=engine.size), problem.module(instance)
    torch.nn.utils.vector_to_parameters(torch.from_numpy(vector), module.parameters())
    _, found = engine.evaluate([(instance, -vector, None), (instance, vector, None)], names)
    return list(found.values()), module(torch.from_numpy(X)).detach().numpy(), instance


@pytest.mark.parametrize("reference", [False, True])
def test_classes_and_targets(reference):
    names = ["test_auroc", "test_f1", "test_perplexity", "test_loss"]
    (area, f1, perplexity, loss), z, instance = scored(CLASSES, names, reference)
    y, z = CLASSES[instance.test.rows], z[instance.test.rows]
    assert area == pytest.approx(sk.roc_auc_score(y, softmax(z, 1), multi_class="ovr"))
    assert (f1, perplexity) == pytest.approx((sk.f1_score(y, z.argmax(1), average="macro"), np.exp(loss)))
    (r2,), z, instance = scored(NOISY, ["train_r2"], reference, model="linear", weights="equal")
    assert r2 == pytest.approx(np.mean([sk.r2_score(NOISY[own], z[own]) for own in map(instance.rows_of, range(3))]))


@pytest.mark.parametrize(
    "options",
    [{}, {"reference": True}, {"loss": torch.nn.BCEWithLogitsLoss()}, {"model": torch.nn.Linear(4, 3)}],
)
def test_several_labels(options):
    found, z, instance = scored(LABELS, ["test_auroc", "test_f1", "test_accuracy", "test_loss"], **options)
    y, z = LABELS[instance.test.rows], z[instance.test.rows]
    loss = np.logaddexp(0, np.where(y, -z, z)).mean()
    f1 = sk.f1_score(y, z > 0, average="macro")
    assert found == pytest.approx([sk.roc_auc_score(y, z), f1, ((z > 0) == y).mean(), loss])


def test_several_labels_train_as_by_autograd_and_are_dealt_by_the_rarest():
    partition = {"kind": "dirichlet", "alpha": 1e-9}
    problem = Problem(data=(X, LABELS), model={"kind": "mlp", "hidden": 5}, partition=partition)
    instance = problem.instance(2, 1)
    rarest = (LABELS * [1, 2, 3]).max(1)[instance.train.rows]
    assert len(set(zip(rarest, instance.owners("train"), strict=True))) == 4
    engines = [Engine(problem, instance, reference=reference) for reference in (False, True)]
    tasks = [Task(instance, 0, client, 0, Descend(engines[0].initial(0)[0], 4, 0.5, 8)) for client in (0, 1)]
    np.testing.assert_allclose(*([result.x for result in engine.run(tasks)] for engine in engines), atol=1e-6)


def test_an_attacker_flips_each_of_several_labels():
    instance = Problem(data=(X, LABELS)).instance(2, 0)
    assert (LabelFlip().relabel(instance.train.y, instance, RNG) == ~LABELS).all()


def test_what_does_not_fit_is_refused():
    for y, options, cause in [
        (NOISY, {"model": "mlp", "metrics": ["auroc"]}, "no metric of regression"),
        (np.eye(3)[CLASSES], {}, "one-hot"),
        (LABELS[:, :2], {"model": "binary_logistic"}, "several labels"),
    ]:
        with pytest.raises(InputError, match=cause):
            scored(y, [], **options)


def test_tuning_races_on_the_validation_twin_of_a_test_target(tmp_path):
    problem = {"data": (X, CLASSES), "test_fraction": 0.2, "validation_fraction": 0.2, "metrics": ["f1"]}
    problem["dtype"] = "float64"
    methods = {"fedavg": {"tune": {"lr": [1e-30, 0.1]}}}
    scenario = {"clients": 2, "seeds": 1, "problem": problem, "methods": methods, "stop": {"rounds": 3}}
    scenario |= {"target": {"test_auroc": 0.6}, "fleet": {"compute": "1s"}}
    results = fd.run(scenario, out=tmp_path / "out", report=False, workers=1)
    assert {"test_auroc", "validation_f1"} <= set(results.metrics)
    assert "test_perplexity" not in results.metrics
    assert results.metrics["test_auroc"].iloc[0] == 0.5
    assert results.runs["time_to_target"].notna().all()
    assert results.metrics["test_loss"].iloc[-1] < np.log(3) - 0.01
