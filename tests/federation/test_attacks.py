"""Attackers in the fleet: what they send and train on, what they leave alone, and how their weight is shown."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.stats import norm

import fedsim_des as fd
from fedsim_des.analysis import sections
from fedsim_des.problems.instance import Instance, Split
from fedsim_des.testing import STUDY, check_algorithm
from fedsim_des.world.attacks import LabelFlip, largest_z


def normed(input_shape, outputs):
    return torch.nn.Sequential(torch.nn.BatchNorm1d(input_shape[0]), torch.nn.Linear(input_shape[0], outputs))


def fleet(attack, count=3, **keys):
    return [{"name": "bad", "count": count, "compute": 1, "attack": attack, **keys}, {"name": "good", "compute": 1}]


@pytest.fixture
def uploads(simulate):
    """The clients of seven, and their uploads, as the first channel meets them."""

    def run(attack, method=None, rounds=1, **problem):
        seen = []

        class Tap(fd.Channel):
            def apply(self, message, state, rng):
                seen.append(message.vectors | {"buffers": message.buffers, "client": message.client})
                return message

        methods = {"m": (method or {"local_steps": 2}) | {"compression": Tap()}}
        scenario = {"clients": 7, "problem": STUDY["problem"] | problem, "fleet": fleet(attack), "methods": methods}
        simulate(scenario | {"stop": {"rounds": rounds}})
        return {name: np.array([each[name] for each in seen]) for name in seen[0]}

    return run


def test_every_vector_and_the_buffers_are_forged_before_the_channels(uploads):
    method = {"algorithm": "scaffold", "option": 1, "local_steps": 2}
    attacks = None, {"kind": "sign_flip", "scale": 4}, {"kind": "little_is_enough", "buffers": False}
    true, flipped, little = (uploads(attack, method, model=normed) for attack in attacks)
    for name in ("update", "gradient", "buffers"):
        np.testing.assert_allclose(flipped[name], true[name] * np.c_[[-4] * 3 + [1] * 4], atol=1e-12)
        expected = true[name].copy()
        if name != "buffers":  # Three of seven lack one of the four honest clients for a majority.
            expected[:3] = true[name].mean(0) - norm.ppf(3 / 4) * true[name].std(0, ddof=1)
        np.testing.assert_allclose(little[name], expected, atol=1e-12)


def test_z_is_the_papers():
    assert largest_z(50, 24) == pytest.approx(norm.ppf(24 / 26))
    assert largest_z(10, 1) == largest_z(1, 1) == 0
    assert largest_z(10, 10) == pytest.approx(norm.ppf(0.9))


def test_a_reply_that_is_used_alone_knows_those_before_it(uploads):
    # All seven start from the first model, so their true updates do not depend on the attack.
    method = {"algorithm": "fedasync", "concurrency": 7}
    true, sent = (uploads(attack, method, 7) for attack in (None, {"kind": "little_is_enough", "z": 2}))
    for index in np.flatnonzero(sent["client"] < 3):
        known = true["update"][: index + 1]
        expected = known.mean(0) - 2 * known.std(0, ddof=1 if index else 0)
        np.testing.assert_allclose(sent["update"][index], expected, atol=1e-12)


def test_noise_has_its_scale_and_is_each_clients_own(uploads):
    model = {"kind": "mlp", "hidden": [400]}
    true, sent = (uploads(attack, model=model)["update"] for attack in (None, {"kind": "noise", "scale": 3}))
    np.testing.assert_allclose(sent[:3].std(1), 3 * np.sqrt((true[:3] ** 2).mean(1)), rtol=0.05)
    assert np.abs(np.corrcoef(np.vstack([sent[:3], true[:1]])) - np.eye(4)).max() < 0.06


def test_flipped_labels_are_trained_on_and_never_scored(simulate, uploads):
    true, sent = (uploads(attack)["update"] for attack in (None, "label_flip"))
    assert np.isclose(true, sent).all(1).tolist() == [False] * 3 + [True] * 4

    x = np.random.default_rng(0).normal(size=(200, 2))
    problem = {"data": lambda: (x, (x[:, 0] > 0).astype(int)), "test_fraction": 0.2}
    scenario = {"clients": 4, "problem": problem, "fleet": {"attack": "label_flip"}, "methods": {"fedavg": {}}}
    scored = {"evaluate": {"metrics": ["train_accuracy", "test_accuracy"]}, "stop": {"rounds": 5}}
    assert (simulate(scenario | scored).metrics.iloc[-1][["train_accuracy", "test_accuracy"]] < 0.1).all()


def test_flipping_mirrors_classes_and_targets_and_leaves_padding():
    def flipped(labels, task, outputs, **fields):
        y = np.array(labels)
        data = Instance(Split(y, y, np.arange(len(y))), np.array([0, len(y)]), np.ones(1), task, outputs)
        return LabelFlip().relabel(y, replace(data, **fields), None).tolist()

    assert flipped([0, 1, 4], "classification", 5) == [4, 3, 0]
    assert flipped([[0, 3, -100]], "classification", 4) == [[3, 0, -100]]
    assert flipped([[1, 2, 4, 0, -100]], "classification", 5, ignored=0) == [[4, 3, 1, 0, -100]]
    assert flipped([[1.0, 0], [2, 10], [5, 30]], "regression", 2) == [[5, 30], [4, 20], [1, 0]]


def test_attacks_change_no_timeline_and_their_weight_is_shown(simulate):
    scenario = {
        "clients": 10,
        "problem": STUDY["problem"],
        "fleet": fleet(None, count=1, compute="250ms"),
        "defaults": {"algorithm": "fedbuff", "concurrency": 10, "buffer": 13, "staleness": "constant"},
        "methods": {"sum": {}, "krum": {"combine": {"kind": "krum", "share": 0.4, "keep": "auto"}}},
        "sweep": {"fleet.bad.attack": [None, {"kind": "noise", "scale": 100}]},
        "stop": {"rounds": 3},
    }
    trained, timed = simulate(scenario), simulate(scenario, timing_only=True)
    jobs = trained.jobs.drop(columns=["fleet.bad.attack", "effective_weight"])
    pd.testing.assert_frame_equal(jobs, timed.jobs[jobs.columns])
    np.testing.assert_array_equal(*np.split(jobs.select_dtypes("number").to_numpy(float, na_value=np.nan), 2))
    shares = trained.activity.attackers().set_index("method")[["of_fleet", "of_weight", "of_effective_weight"]]
    np.testing.assert_allclose(shares.loc[["sum", "krum"]], [[0.1, 4 / 13, 4 / 13], [0.1, 4 / 13, 0]])
    (table,) = sections.attackers(trained, SimpleNamespace(point=1))
    assert [row[-3:-1] for row in table.rows] == [["31%", "31%"], ["31%", "0%"]]
    assert not list(sections.attackers(trained, SimpleNamespace(point=0)))
    assert timed.jobs.query("method == 'krum' and outcome == 'used'")["effective_weight"].isna().all()


def test_the_exchanges_of_secure_aggregation_count_as_no_further_jobs(timeline):
    results = timeline(fleet("noise", count=1), {"rounds": 2}, {"secure_aggregation": {}}, clients=4)
    assert len(results.jobs) > 8
    assert results.activity.participation()["used"].tolist() == [2] * 4
    assert results.activity.attackers()["of_weight"].tolist() == [0.25]


class Pull(fd.Attack):
    def relabel(self, labels, data, rng):
        return rng.permutation(labels)

    def forge(self, vector, cohort, rng):
        return cohort.mean + rng.normal(size=len(vector)) * cohort.deviation / 10


@pytest.mark.parametrize("algorithm", ["fedasync", "icgm"])
def test_own_code_keeps_the_contract(algorithm):
    check_algorithm(algorithm, scenario={"fleet": {"attack": Pull}, "stop": {"rounds": 6}})


class Stray(fd.Attack):
    def relabel(self, labels, data, rng):
        return labels + 1


@pytest.mark.parametrize(
    ("problem", "attack", "cause"),
    [(STUDY["problem"], Stray, "classes 0 to 3"), ({"data": "quadratic"}, "label_flip", "has no labels")],
)
def test_refusals(simulate, problem, attack, cause):
    scenario = {"clients": 4, "problem": problem, "fleet": fleet(attack), "methods": {"gd": {}}}
    with pytest.raises(fd.InputError, match=cause):
        simulate(scenario | {"stop": {"rounds": 1}})
