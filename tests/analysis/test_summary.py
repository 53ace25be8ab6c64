import numpy as np
import pandas as pd
import pytest

from fedsim_des.core.errors import InputError, InputWarning


def run(method, seed, arrival=None, status="budget", time=100, rounds=10):
    ending = {"status": status, "time": time, "cost": time / 10, "rounds": rounds}
    reached = {"time_to_target": arrival, "cost_to_target": arrival / 10} if arrival else {}
    return {"method": method, "seed": seed, **ending, **reached}


def evaluations(method, seed, losses, step=10, metric="train_loss"):
    key = {"method": method, "seed": seed}
    return [{**key, "round": i, "time": i * step, "cost": i, metric: loss} for i, loss in enumerate(losses)]


def test_a_missed_seed_is_counted_and_raises_the_estimate(folder):
    runs = [run("a", 0, 10), run("a", 1, 40), run("a", 2, 20), run("a", 3)]
    (row,) = folder({"runs": runs}).summary().itertuples()
    assert (row.seeds, row.missed, row.failed) == (4, 1, 0)
    assert row.time_to_target > (10 * 40 * 20 * 100) ** 0.25
    assert row.cost_to_target == pytest.approx(row.time_to_target / 10)


@pytest.mark.parametrize("status", ["diverged", "stalled", "error"])
@pytest.mark.parametrize("stop", [{"time": 100}, {"rounds": 10}])
def test_a_run_that_fails_early_is_as_bad_as_one_that_spends_the_budget(folder, status, stop):
    runs = [run(method, seed, 30 + seed) for method in ("fails", "misses", "steady") for seed in range(3)]
    runs += [run("fails", 3, status=status, time=1, rounds=1), run("misses", 3), run("steady", 3, 60)]
    fails, misses, steady = folder({"runs": runs}, stop=stop).summary().itertuples()
    assert fails.time_to_target == misses.time_to_target > steady.time_to_target
    assert (fails.missed, fails.failed, fails.time) == (1, 1, 100)
    assert fails.time_per_round >= steady.time_per_round == 10


def test_a_method_that_stops_soon_neither_wins_nor_is_beaten(folder):
    runs = [run("quits", seed, time=1) for seed in range(8)] + [run("slow", seed, 90) for seed in range(8)]
    results = folder({"runs": runs}, stop={"rounds": 10})
    assert results.summary()["time_to_target"].tolist() == [np.inf, 90]
    np.testing.assert_equal(results.speedup("slow")["speedup"].to_numpy(), [np.nan, 1])


@pytest.mark.filterwarnings("ignore:Only . of")
def test_speedups_are_paired_on_the_seeds_that_both_methods_have(folder):
    runs = [run("base", seed, time) for seed, time in enumerate([2, 90, 30, 8])]
    runs += [run("new", seed, time) for seed, time in [(1, 45), (2, 15), (3, 4), (4, 1)]]
    row = folder({"runs": runs}).speedup("base").iloc[1]
    assert row[["speedup", "low", "high", "wins", "seeds"]].tolist() == pytest.approx([2, 2, 2, 3, 3])


def test_a_target_chosen_afterwards_must_be_sustained(folder):
    courses = [[2, 0.9, 2, 0.9, 0.8], [2, 2, 2, 2, 0.9], [1, 1, 2, np.nan, 2]]
    metrics = [row for seed, losses in enumerate(courses) for row in evaluations("a", seed, losses)]
    results = folder({"runs": [run("a", seed, time=40) for seed in range(3)], "metrics": metrics}, target=None)
    assert results.to_target({"train_loss": 1})["time"].tolist() == [10, 40, 0]
    sustained = results.to_target({"train_loss": 1, "sustain": 2})
    assert sustained[["reached", "time"]].to_numpy().tolist() == [[True, 30], [False, 40], [True, 0]]
    assert results.summary({"train_loss": 1, "sustain": 2})["missed"].tolist() == [1]
    assert "missed" not in results.summary()


def test_an_accuracy_is_reached_from_below(folder):
    metrics = evaluations("a", 0, [0.1, 0.6, 0.9], metric="test_accuracy")
    results = folder({"runs": [run("a", 0)], "metrics": metrics})
    assert results.to_target({"test_accuracy": 0.6})["time"].tolist() == [10]
    assert results.to_target({"metric": "test_accuracy", "threshold": 0.6, "above": False})["time"].tolist() == [0]
    with pytest.raises(InputError, match="between 0 and 1"):
        results.to_target({"test_accuracy": 60})


def test_the_scenarios_own_target_gives_the_same_answer_afterwards(folder, toy):
    results = folder(toy(list("abcd"), 4, diverging="b"))
    pd.testing.assert_frame_equal(results.summary({"train_loss": 0.5}), results.summary())


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (None, "no target"),
        (0.5, "one metric with its threshold"),
        ({"trainloss": 1}, "Did you mean 'train_loss'"),
        ({"train_loss": "low"}, "threshold.* number"),
        ({"train_loss": np.nan}, "finite number"),
        ({"train_loss": 1, "above": "maybe"}, "above"),
        ({"train_loss": 1, "sustain": 0}, "sustain"),
    ],
)
def test_bad_targets_are_refused(folder, target, message):
    with pytest.raises(InputError, match=message):
        folder({"runs": [run("a", 0)], "metrics": evaluations("a", 0, [1])}, target=None).to_target(target)


def test_a_timing_only_study_compares_rounds_and_ignores_its_target(folder):
    results = folder({"runs": [run("a", 0, rounds=10), run("b", 0, rounds=50)]}, timing_only=True)
    assert results.summary()["time_per_round"].tolist() == [10, 2]
    assert results.speedup("a")["speedup"].tolist() == [1, 5]


def test_a_round_cut_short_by_the_budget_does_not_lengthen_the_others(folder):
    results = folder({"runs": [run("a", 0, time=29, rounds=2)], "metrics": evaluations("a", 0, [3, 2, 1])})
    assert results.summary()["time_per_round"].tolist() == [10]


def test_curves_never_look_ahead_and_keep_every_seed(folder):
    runs = [run("a", 0, time=40), run("a", 1, time=40), run("a", 2, status="diverged", time=20)]
    metrics = evaluations("a", 0, [9, 7, 5, 3, 1]) + evaluations("a", 1, [9, 8, 6], step=20)
    results = folder({"runs": runs, "metrics": metrics + evaluations("a", 2, [9, 0.5, np.nan])})
    curve = results.curves(steps=4)
    assert curve["time"].tolist() == [0, 10, 20, 30, 40]
    assert curve["train_loss"].tolist() == [9, 7, 8, 8, 6]
    assert curve["upper_quartile"].tolist() == [9, 8, np.inf, np.inf, np.inf]
    assert results.summary()["final_train_loss"].tolist() == [6]


def test_a_far_quicker_method_still_gets_a_fine_grid_which_the_others_share(folder):
    metrics = evaluations("quick", 0, [3, 2, 1], step=0.01) + evaluations("slow", 0, [3, 2, 1], step=50)
    curves = folder({"runs": [run("quick", 0), run("slow", 0)], "metrics": metrics}).curves()
    quick, slow = (own for _, own in curves.groupby("method"))
    assert set(quick["train_loss"]) == {1, 2, 3}
    assert set(quick["time"][:-1]) < set(slow["time"])


def test_missed_seeds_still_bound_their_own_mean(folder):
    runs = [run("some", 0, 25), run("some", 1), run("none", 0), run("none", 1), run("all", 0, 4), run("all", 1, 9)]
    assert folder({"runs": runs}).summary()["time_to_target_at_least"].tolist() == [50, 100, 6]


def test_an_unfinished_study_warns_of_what_is_missing(folder):
    for analysis in (lambda results: results.summary(), lambda results: results.speedup("done")):
        results = folder({"runs": [run("done", 0, 10)]}, methods=["done", "pending"])
        with pytest.warns(InputWarning, match="1 of 2 runs.* of pending are missing") as caught:
            analysis(results), analysis(results)
        assert len(caught) == 1


def test_a_method_with_no_epsilon_is_not_compared_by_it(folder):
    spent = {"private": 3.0, "noiseless": float("inf"), "plain": None}
    runs = [
        run(name, seed, 10) | {"epsilon": e, "epsilon_to_target": e} for name, e in spent.items() for seed in (0, 1)
    ]
    speedups = folder({"runs": runs}).speedup("private", "epsilon")
    assert speedups["speedup"][0] == 1
    assert speedups[["speedup", "low", "high"]][1:].isna().all(axis=None)
