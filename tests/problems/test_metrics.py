"""The built-in metrics, for each group, against scikit-learn."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics as sk

from fedsim_des.core.target import Target, should_rise
from fedsim_des.problems.metrics import BUILT_IN, Predictions, of_split

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
CLASSIFYING = ("auroc", "f1", "balanced_accuracy", "perplexity")
SIZES = [90, 20, 3, 1, 0, 2]
GROUPS = np.random.default_rng(0).permutation(np.repeat(np.arange(-1, len(SIZES)), [4, *SIZES]))


def mean(values):
    return np.mean(values) if len(values) else np.nan


def areas(pairs):
    return mean([sk.roc_auc_score(y, p) for y, p in pairs if 0 < y.sum() < len(y)])


def of_classes(y, p):
    if not len(y):
        return [np.nan] * 4
    area = areas((y == label, p[:, label].round(9)) for label in range(p.shape[1]))
    shares = sk.f1_score(y, p.argmax(1), average="macro"), sk.balanced_accuracy_score(y, p.argmax(1))
    return [area, *shares, np.exp(sk.log_loss(y, p, labels=range(p.shape[1])))]


def by_group(found, names=CLASSIFYING):
    return np.column_stack([BUILT_IN[name](found, GROUPS, len(SIZES)) for name in names])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(("outputs", "positions"), [(1, 1), (2, 1), (6, 1), (40, 3), (1, 3)])
def test_classes_with_ties_padding_and_absent_ones(outputs, positions, dtype):
    rng = np.random.default_rng(outputs)
    z = rng.normal(size=(9, outputs)).astype(dtype)[rng.integers(9, size=(len(GROUPS), positions))]
    y = np.where(rng.random(z.shape[:2]) < 0.1, -100, rng.integers(min(max(outputs, 2), 5), size=z.shape[:2]))
    p = softmax(np.concatenate([0 * z, z], 2).astype(float) if outputs == 1 else z.astype(float), 2)
    found = Predictions.of_scores(z.reshape(-1, outputs), y, CLASSIFYING)
    masks = [(group == GROUPS)[:, None] & (y >= 0) for group in range(len(SIZES))]
    np.testing.assert_allclose(by_group(found), [of_classes(y[own], p[own]) for own in masks])
    assert [of_split(name, found) for name in CLASSIFYING] == pytest.approx(of_classes(y[y >= 0], p[y >= 0]))
    given, threshold = (p[..., 1:], 0.5) if outputs == 1 else (p, 0.0)
    chances = Predictions.of_scores(given.reshape(-1, outputs), y, CLASSIFYING, threshold=threshold)
    np.testing.assert_allclose(by_group(chances), by_group(found))


def test_several_labels():
    rng = np.random.default_rng(1)
    z = (rng.normal(size=(len(GROUPS), 4)) - [0, 1, 2, 9]).round(1).astype(np.float32)
    y = (rng.random(z.shape) < [0.5, 0.2, 0.05, 0]).astype(int)
    found = by_group(Predictions.of_scores(z.reshape(-1, 1), y, CLASSIFYING, multilabel=True))
    for group in np.flatnonzero(SIZES):
        labels, scores = y[group == GROUPS], z[group == GROUPS].astype(float)
        expected = [
            areas(zip(labels.T, scores.T, strict=True)),
            sk.f1_score(labels, scores > 0, average="macro", zero_division=np.nan),
            mean(list(map(sk.balanced_accuracy_score, labels.T, scores.T > 0))),
            np.exp(sk.log_loss(labels.ravel(), expit(scores.ravel()), labels=[0, 1])),
        ]
        np.testing.assert_allclose(found[group], expected)
    assert np.isnan(found[SIZES.index(0)]).all()


def test_regression():
    y, guesses = 1e6 + np.random.default_rng(2).normal(size=(2, len(GROUPS), 3))
    found = by_group(Predictions(y, guesses), ["mae", "r2"])
    for group in np.flatnonzero(SIZES):
        own = y[group == GROUPS], guesses[group == GROUPS]
        np.testing.assert_allclose(found[group], [sk.mean_absolute_error(*own), sk.r2_score(*own)])
    assert np.isnan(of_split("r2", Predictions(np.full((7, 1), 0.1), np.zeros((7, 1)))))


def test_a_model_that_diverged_has_no_auroc():
    assert np.isnan(of_split("auroc", Predictions.of_scores(np.array([[0], [np.nan]]), np.arange(2), ["auroc"])))


def test_each_knows_its_direction():
    rising = {name for name in BUILT_IN if should_rise(f"validation_{name}")}
    assert rising == {"auroc", "f1", "balanced_accuracy", "r2"}
    assert should_rise("test_mae") is should_rise("train_perplexity") is False
    assert should_rise("validation_own", Target.model_validate({"test_own": 1, "above": True}))
    with pytest.raises(ValueError, match="auroc is a fraction"):
        Target.model_validate({"test_auroc": 85})
