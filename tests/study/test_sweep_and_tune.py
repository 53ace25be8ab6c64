import json

import pandas as pd
import pytest

import fedsim_des as fd

BASE = {
    "clients": 4,
    "seeds": 2,
    "problem": {"data": "digits"},
    "fleet": {"compute": 1},
    "defaults": {"batch_size": "full"},
    "methods": {"m": {}},
    "stop": {"rounds": 20},
    "target": {"train_loss": 1.5},
}


def test_each_sweep_point_equals_the_scenario_run_alone(simulate):
    swept = simulate(BASE | {"sweep": {"defaults.lr": [0.1, 1], "clients": [2, 3]}})
    alone = simulate(BASE, set={"defaults.lr": 1, "clients": 2})
    assert len(swept.runs) == 8
    at_point = swept.metrics.query("`defaults.lr` == 1 and clients == 2").reset_index(drop=True)
    pd.testing.assert_frame_equal(at_point[alone.metrics.columns], alone.metrics)
    assert swept.model("m", 1, point={"defaults.lr": 1, "clients": 2})["bias"].equal(alone.model("m", 1)["bias"])
    assert (swept.contacts["clients"] == swept.contacts["clients_reached"]).all()


def test_swept_components_become_text_and_all_points_share_their_columns(simulate):
    results = simulate(BASE | {"sweep": {"fleet.compute": ["1s", {"kind": "exponential", "mean": "1s/step"}]}})
    clients = pd.read_parquet(results.folder / "clients")
    assert set(clients["fleet.compute"]) == {"1s", '{"kind": "exponential", "mean": "1s/step"}'}
    assert (clients["compute"].isna() != clients["compute_per_step"].isna()).all()


def test_tuning_picks_on_its_own_seeds_and_reports_on_the_others(simulate):
    results = simulate(BASE | {"methods": {"m": {"tune": {"lr": [0.001, 0.3, 1, 1e4]}}, "plain": {}}})
    table, trials = results.table("tuning"), fd.load(results.folder / "trials")
    assert json.loads(table.query("chosen")["setting"].item()) == {"lr": 1}
    assert table["missed"].tolist() == [3, 0, 0, 3]
    assert set(trials.runs["seed"]).isdisjoint(results.runs["seed"])
    assert not any(column.startswith("test_") for column in trials.metrics)
    assert results.manifest["notes"] == []
    pd.testing.assert_frame_equal(results.runs.query("method == 'm'"), simulate(BASE, set={"defaults.lr": 1}).runs)


def test_methods_share_one_trial_budget_and_an_edge_is_flagged(simulate):
    methods = {"big": {"tune": {"lr": [0.01, 0.02, 0.04], "local_steps": [1, 2, 3]}}, "small": {}}
    scenario = BASE | {"methods": methods, "tune": {"trials": 3, "criterion": "train_loss", "seeds": [7]}}
    results = simulate(scenario, set={"defaults.tune.lr": [0.01, 0.02, 0.03]})
    assert results.table("tuning").groupby("method").size().tolist() == [3, 3]
    assert any("'small': the best lr, 0.03, is on the edge" in note for note in results.manifest["notes"])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"target": {"test_accuracy": 0.5}}, "test data"),
        ({"tune": {"criterion": "test_loss"}}, "test data"),
        ({"tune": {"seeds": [1, 2]}}, "both to tune and to report"),
        ({"methods": {"m": {"tune": {"cohort": [2, 9]}}}}, "the fleet has 4"),
    ],
)
def test_unfair_or_invalid_tuning_is_refused(simulate, change, words):
    with pytest.raises(fd.InputError, match=words):
        simulate(BASE | {"methods": {"m": {"tune": {"lr": [0.1, 1]}}}} | change)


def test_a_tuned_study_resumes_and_a_changed_one_is_refused_before_any_trial(simulate):
    tuned = BASE | {"methods": {"m": {"tune": {"lr": [0.1, 1]}}}}
    untuned = simulate(BASE).folder
    with pytest.raises(fd.InputError, match="different study"):
        simulate(tuned, out=untuned)
    assert not (untuned / "trials").exists()
    folder = simulate(tuned).folder
    assert len(simulate(tuned | {"seeds": 3}, out=folder).runs) == 3
    with pytest.raises(fd.InputError, match="local_steps was unset and is now 2"):
        simulate(tuned | {"seeds": 3}, out=folder, set={"defaults.local_steps": 2})


@pytest.mark.parametrize(
    ("method", "change", "words"),
    [
        ({"tune": {"lr": [0.1, 1]}}, {"sweep": {"methods.m.lr": [1, 2]}}, "same runs"),
        ({"lr": 0.1}, {"sweep": {"defaults.lr": [1, 2]}}, "same runs"),
        ({"tune": {"lr": [0.1, 1]}}, {"methods.m.lr": 2}, "no effect"),
    ],
)
def test_a_key_that_would_label_runs_without_changing_them_is_refused(simulate, method, change, words):
    with pytest.raises(fd.InputError, match=words):
        simulate(BASE | {"methods": {"m": method}}, set=change)


def test_tuning_passes_over_a_setting_that_touches_the_target_and_loses_it(simulate):
    class Overshooting(fd.Algorithm):
        """Gradient descent that, if `hasty`, goes faster for ten rounds and then forgets what it has learnt."""

        hasty: bool

        async def step(self, state, fed):
            descent = fd.Algorithm.model_validate({"algorithm": "gd", "lr": 1 if self.hasty else 0.5})
            state = await descent.step(state, fed)
            state.x = state.x * (0 if self.hasty and fed.round >= 10 else 1)
            return state

    scenario = BASE | {"defaults": {}, "tune": {"seeds": 1}}
    scenario |= {"methods": {"m": {"algorithm": Overshooting, "tune": {"hasty": [True, False]}}}}
    results = simulate(scenario)
    table = results.table("tuning")
    assert table["score"][0] < table["score"][1]
    assert table[["missed", "chosen"]].to_numpy().tolist() == [[1, False], [0, True]]
    pd.testing.assert_frame_equal(simulate(scenario, out=results.folder).table("tuning"), table)
    assert simulate(scenario, set={"stop.at_target": True}).table("tuning")["chosen"].tolist() == [True, False]


def test_an_added_point_may_bring_its_columns_to_a_later_whole_run(simulate, monkeypatch):
    """Of the first points only the one without `power` needs a second run for the whole budget."""

    def judge(search, runs, metrics, lost):
        again = json.loads(search.setup.values["fleet"])["compute"] != 2
        best = int(again and 0 in lost)
        return [{"setting": str(index), "score": 1.0, "missed": 0, "chosen": index == best} for index in (0, 1)]

    monkeypatch.setattr("fedsim_des.study.planning.tuning.judge", judge)
    fleets = [{"compute": 1}, {"compute": 2, "power": {"compute": "2W"}}, {"compute": 3, "power": {"compute": "2W"}}]
    scenario = {
        "clients": 4,
        "seeds": 1,
        "problem": {"data": {"kind": "synthetic", "samples": 100}},
        "methods": {"m": {"tune": {"lr": [0.1, 1]}}},
        "tune": {"seeds": 1},
        "stop": {"rounds": 2},
        "target": {"train_loss": 1},
    }
    path = simulate(scenario | {"sweep": {"fleet": fleets[:2]}}).folder
    assert len(simulate(scenario | {"sweep": {"fleet": fleets}}, out=path).runs) == 3
    assert len(fd.load(path / "trials" / "whole-2").runs) == 2
