"""GD, SCAFFOLD, Scaffnew, FedDyn and SABER against plain NumPy, iterate by iterate."""

import numpy as np
import pytest

import fedsim_des as fd

LOCAL = {"cohort": 2, "local_steps": 3, "batch_size": "full", "lr": 0.1}
PROX = {"prox": 3, "smoothness": 3}
LOSSY = {"fleet": {"compute": "1s", "dropout": {"probability": 0.4}}}
FLEETS = pytest.mark.parametrize("fleet", [{}, LOSSY], ids=["reliable", "lossy"])


def same(one, other):
    np.testing.assert_allclose(one, other, rtol=0, atol=1e-11)


def descend(run, client, x, steps, shift, prox=0):
    y = x
    for _ in range(steps):
        y = y - 0.1 * (run.local(client, y) + shift + prox * (y - x))
    return y


def heard(run, round, strategy):
    return [client for contact in run.contacts(round, strategy) for client in contact]


@FLEETS
def test_gd(course, fleet):
    run = course({"algorithm": "gd", "lr": 0.1}, **fleet)
    x = run.zero
    for found in run.iterates[1:]:
        x = x - 0.1 * run.full(x)
        same(found, x)
    assert run.cost > 12 * 3 * 7 if fleet else run.cost == 12 * 3 * 7


@FLEETS
@pytest.mark.parametrize("option", [1, 2])
def test_scaffold(course, option, fleet):
    run = course({"algorithm": "scaffold", "option": option, "lost": "rescale", **LOCAL}, **fleet)
    x, variates = run.zero, np.zeros((6, len(run.zero)))
    for round, found in enumerate(run.iterates[1:], 1):
        c, ends = run.shares @ variates, {}
        for i in heard(run, round, "random"):
            ends[i] = descend(run, i, x, 3, c - variates[i])
            variates[i] = run.local(i, x) if option == 1 else variates[i] - c + (x - ends[i]) / 0.3
        x = np.average(list(ends.values()), axis=0, weights=run.shares[list(ends)]) if ends else x
        same(found, x)
    assert run.cost == 12 * 3


def test_scaffold_at_the_papers_charge(course):
    run = course({"algorithm": "scaffold", "option": "I", "charge": "paper", **LOCAL})
    x, variates = run.zero, np.array([run.local(i, run.zero) for i in range(6)])
    for round, found in enumerate(run.iterates[1:], 1):
        cohort, c = heard(run, round, "random"), run.shares @ variates
        ends = [descend(run, i, x, 3, c - variates[i]) for i in cohort]
        variates[cohort] = [run.local(i, x) for i in cohort]
        same(found, x := np.average(ends, axis=0, weights=run.shares[cohort]))
    assert run.cost == 3 * 7 + 12 * (3 + 7)


@FLEETS
def test_scaffnew(course, fleet):
    run = course({"algorithm": "scaffnew", "lr": 0.1, "probability": 0.3}, **fleet)
    x, h = run.zero, np.zeros((6, len(run.zero)))
    for round, found in enumerate(run.iterates[1:], 1):
        (steps,) = {steps for contact in run.contacts(round, "arbitrary") for steps in contact.values()}
        z = np.array([descend(run, i, x, steps, -h[i]) for i in range(6)])
        same(found, x := run.shares @ z)
        h += 0.3 / 0.1 * (x - z)


def test_scaffnew_at_probability_one_is_gd(course):
    same(course({"algorithm": "scaffnew", "probability": 1}).iterates, course({"algorithm": "gd"}).iterates)


@pytest.mark.parametrize(("start", "fleet"), [("full", {}), ("cheap", LOSSY)])
def test_feddyn(course, start, fleet):
    run = course({"algorithm": "feddyn", "prox": 2, "start": start, "lost": "rescale", **LOCAL}, **fleet)
    x = run.zero
    h = np.array([run.local(i, x) - run.full(x) for i in range(6)]) * (start == "full")
    for round, found in enumerate(run.iterates[1:], 1):
        if cohort := heard(run, round, "random"):
            ends = np.array([descend(run, i, x, 3, -h[i], prox=2) for i in cohort])
            h[cohort] -= 2 * (ends - x)
            x = np.average(ends, axis=0, weights=run.shares[cohort]) - run.shares @ h / 2
        same(found, x)
    assert run.cost == 3 * 7 * (start == "full") + 12 * 3


@FLEETS
@pytest.mark.parametrize("variant", ["full", "partial"])
def test_saber(course, variant, fleet):
    run = course({"algorithm": "saber", "variant": variant, "prox": 2, **LOCAL}, **fleet)
    x, v, refreshes = run.zero, run.full(run.zero), 0
    for round, found in enumerate(run.iterates[1:], 1):
        (solver,), *cohort = filter(None, run.contacts(round, "random"))
        y = descend(run, solver, x, 3, v - run.local(solver, x), prox=2)
        v = v + run.sampled(cohort[0], y) - run.sampled(cohort[0], x) if cohort else run.full(y)
        refreshes += not cohort
        same(found, x := y)
    assert 0 < refreshes < 12 if variant == "full" else refreshes == 0


@pytest.mark.parametrize("option", [1, 2])
def test_scaffold_stays_at_the_optimum_of_unequal_quadratics_and_fedavg_does_not(course, option):
    problem = {"data": {"kind": "quadratic", "dimension": 3, "terms": 1, "noise": 60, "flat": 0}, "dtype": "float64"}
    local = LOCAL | {"lr": 0.001}
    run = course({"algorithm": "scaffold", "option": option, **local}, 400, problem=problem)
    a, b = run.data.train.x.swapaxes(0, 1)
    optimum = (a * b).sum(0) / a.sum(0)
    assert abs(np.array(run.iterates[-20:]) - optimum).max() < 1e-9
    assert abs(np.array(course(local, 100, problem=problem).iterates[-20:]) - optimum).max() > 0.1


@pytest.mark.parametrize(
    "method",
    [
        {"algorithm": "gd", "lr": 0.3},
        {"algorithm": "scaffnew", "lr": 0.2, "probability": 0.5},
        {"algorithm": "scaffold", **LOCAL},
        {"algorithm": "scaffold", **LOCAL, "option": 1, "charge": "paper", "lr": 0.05},
        {"algorithm": "feddyn", **LOCAL},
        {"algorithm": "saber", **LOCAL},
        *({"algorithm": "icgm", "estimator": name, **PROX} for name in ("rg_saga", "rg_svrg", "saga", "svrg", "exact")),
        {"algorithm": "icgm", "start": "cheap", **PROX},
    ],
    ids=str,
)
def test_unequal_clients_that_drop_jobs_reach_the_weighted_optimum(course, method):
    run = course(method, 250, fleet={"compute": "1s", "dropout": {"probability": 0.1}})
    x = run.iterates[-1]
    assert np.linalg.norm(run.full(x)) < 1e-3
    assert np.linalg.norm(np.mean([run.local(i, x) for i in range(6)], axis=0)) > 0.05


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"algorithm": "scaffnew", "sampler": "uniform"}, "unknown option of algorithm scaffnew"),
        ({"algorithm": "gd", "deadline": "1s"}, "unknown option of algorithm gd"),
        ({"algorithm": "scaffold", "option": 1, "deadline": 1, "partial_work": True}, "cannot be cut short"),
        ({"algorithm": "saber", "variant": "partial", "refresh": 0.1}, "never synchronises"),
        ({"algorithm": "saber", "cohort": 3}, "capacity is 2"),
    ],
)
def test_refusals(course, method, message):
    with pytest.raises((fd.InputError, ValueError), match=message):
        course(method)
