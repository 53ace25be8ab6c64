import numpy as np
import pandas as pd
import pytest

from fedsim_des.core.errors import InputError

# For each round, its contacts: a strategy and the price profile's factor. The target is met in round 2.
PLANS = {
    "full": [[("arbitrary", 1), ("arbitrary", 1)], [("arbitrary", 2)], [("arbitrary", 1)]],
    "light": [[("arbitrary", 1), *[("random", 1)] * 4], [("delegate", 1), ("random", 2.5)], [("random", 1)]],
}


@pytest.fixture
def priced(folder):
    def build(**costs):
        tables = {"runs": [], "metrics": [], "contacts": []}
        for method, plan in PLANS.items():
            key, totals = {"method": method, "seed": 0}, [0]
            for number, contacts in enumerate(plan, 1):
                totals.append(totals[-1])
                for strategy, factor in contacts:
                    totals[-1] += costs[strategy] * factor
                    contact = {"strategy": strategy, "price_factor": factor, "cost": costs[strategy] * factor}
                    tables["contacts"].append({**key, "contact": len(tables["contacts"]), "round": number, **contact})
            for number, cost in enumerate(totals):
                tables["metrics"].append(
                    {**key, "round": number, "time": number, "cost": cost, "train_loss": 1 / (1 + number**2)}
                )
            arrival = {"rounds_to_target": 2, "time_to_target": 2, "cost_to_target": totals[2]}
            tables["runs"].append({**key, "status": "budget", "rounds": 3, "time": 3, "cost": totals[3], **arrival})
        return folder(tables, costs=costs)

    return build


def test_the_summary_splits_cost_by_strategy(priced):
    summary = priced(arbitrary=4, random=2, delegate=1).summary()
    split = summary[["cost_arbitrary", "cost_random", "cost_delegate", "cost"]]
    assert split.to_numpy().tolist() == [[20, 0, 0, 20], [4, 15, 1, 20]]


@pytest.mark.parametrize("paid", [(1, 1, 1), (0.3, 0.1, 0.7), (4, 1, 0), (0, 0, 0)])
def test_repricing_equals_a_run_at_those_prices(priced, paid):
    original = priced(**dict(zip(("arbitrary", "random", "delegate"), paid, strict=True)))
    before, direct = original.summary(), priced(arbitrary=7, random=2, delegate=0.5)
    repriced = original.reprice(arbitrary=7).reprice(random=2, delegate=0.5)
    for table in ("runs", "metrics", "contacts"):
        pd.testing.assert_frame_equal(getattr(repriced, table), getattr(direct, table))
    pd.testing.assert_frame_equal(repriced.summary(), direct.summary())
    pd.testing.assert_frame_equal(original.summary(), before)


def test_repricing_at_the_same_prices_changes_nothing_even_with_misses(folder, toy):
    results = folder(toy(list("abcd"), 4, diverging="b"), stop={"cost": 200})
    pd.testing.assert_frame_equal(results.reprice(arbitrary=4).summary(), results.summary())


def test_two_methods_trade_places_where_their_costs_meet(priced):
    # To the target, with C_R = 2: full costs 4 C_A and light costs C_A + 6.5 * 2 + 1, so they meet at C_A = 14 / 3.
    crossing = priced(arbitrary=4, random=2, delegate=1).crossover("light", "full")
    assert crossing.tolist() == [pytest.approx(7 / 3), "full", "light"]


def test_a_method_that_is_always_cheaper_has_no_crossover(folder, toy):
    crossing = folder(toy(list("abc"), 3)).crossover("a", "c")
    assert np.isnan(crossing["ratio"])
    assert crossing["cheaper_below"] == crossing["cheaper_above"] == "c"


@pytest.mark.parametrize("price", [-1, np.nan, np.inf, "4"])
def test_bad_prices_are_refused(priced, price):
    with pytest.raises(InputError, match="arbitrary price"):
        priced(arbitrary=1, random=1, delegate=1).reprice(arbitrary=price)
