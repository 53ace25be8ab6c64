"""Prices that vary in time, and the constants that are measured along the iterates."""

import numpy as np
import pytest

import fedsim_des as fd

RUSH = {"kind": "steps", "base": 2, "points": [["0s", 1], ["2s", 3]], "period": "4s"}
SECANTS = ["smoothness", "delegate_dissimilarity", "dissimilarity"]


def test_a_contact_pays_the_price_at_its_start(timeline):
    results = timeline({"compute": "1s"}, {"cost": 19}, {"cohort": 1}, clients=3, costs={"random": RUSH})
    assert results.contacts["cost"].tolist() == [2, 2, 6, 6, 2]
    assert results.contacts["price_factor"].tolist() == [1, 1, 3, 3, 1]
    assert results.reprice(random=1).runs["cost"].item() == 9


def test_methods_meet_the_same_random_prices_and_seeds_do_not(timeline):
    costs = {"random": {"kind": "markov", "dwell": "2s"}, "arbitrary": {"kind": "markov", "dwell": "2s"}}
    methods = {"a": {"cohort": 1}, "b": {"cohort": 2, "sampler": "weighted"}}
    results = timeline({"compute": "1s"}, {"rounds": 30}, clients=3, seeds=2, costs=costs, methods=methods)
    paid = results.contacts.groupby(["method", "seed"])["cost"].agg(list)
    assert paid["a", 0] == paid["b", 0] != paid["a", 1]


@pytest.mark.parametrize(
    ("price", "message"),
    [(-1, "greater than or equal to 0"), ("diurnl", "Did you mean 'diurnal'"), (RUSH | {"base": [1, 2]}, "one number")],
)
def test_a_bad_price_is_named(timeline, price, message):
    with pytest.raises(fd.InputError, match=f"costs.random.*{message}"):
        timeline({"compute": "1s"}, {"rounds": 1}, {"cohort": 1}, clients=3, costs={"random": price})


def test_secants_are_over_the_last_step_and_change_nothing(course):
    method = {"algorithm": "scaffold", "cohort": 2, "batch_size": 4}
    run, plain = course(method, evaluate={"every": 4, "metrics": SECANTS}), course(method)
    start, *rows = run.rows.standard["metrics"]
    assert np.isnan(start[-3:]).all()
    assert [row[1] for row in rows] == [4, 8, 12]
    for row in rows:
        old, new = run.iterates[row[1] - 1 : row[1] + 1]
        own, whole = run.local(0, new) - run.local(0, old), run.full(new) - run.full(old)
        gaps = [run.sampled([i], new) - run.sampled([i], old) - whole for i in range(6)]
        lengths = np.linalg.norm(own), np.linalg.norm(own - whole), np.linalg.norm(gaps) / np.sqrt(6)
        assert row[-3:] == pytest.approx(lengths / np.linalg.norm(new - old))
    assert np.array_equal(run.iterates, plain.iterates)
    assert run.cost == plain.cost
