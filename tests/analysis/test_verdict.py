"""What the verdict may claim, on studies whose right answer is known."""

import shutil
import subprocess

import numpy as np
import pytest

from fedsim_des.analysis.comparison import comparisons
from fedsim_des.analysis.latex import escape, latex_table
from fedsim_des.analysis.notes import study_notes
from fedsim_des.analysis.tables import main_table, tuning_table
from fedsim_des.analysis.verdict import sweep_verdict, verdict
from fedsim_des.analysis.wording import TextTable

FREE = {"arbitrary": 1, "random": 1, "delegate": 1}


def study(seeds=3, every=1, **methods):
    """Tables from each method's seconds a round and its loss at each round, which may be a function of the seed."""
    runs, metrics = [], []
    for method, (seconds, losses) in methods.items():
        for seed in range(seeds):
            own, key = np.array(losses(seed) if callable(losses) else losses, float), {"method": method, "seed": seed}
            metrics += [
                {**key, "round": at, "time": at * seconds, "cost": at, "train_loss": own[at]}
                for at in range(0, len(own), every)
            ]
            run = {**key, "status": "budget", "rounds": len(own) - 1, "time": (len(own) - 1) * seconds}
            for at in np.flatnonzero(own <= 0.5)[:1]:
                run |= {"rounds_to_target": at, "time_to_target": at * seconds, "cost_to_target": at}
            runs.append(run | {"cost": len(own) - 1})
    return {"runs": runs, "metrics": metrics}


def falling(arrival, rounds=40):
    return 0.5 * 2 ** ((arrival - np.arange(rounds + 1)) / 10)


def said(results):
    return " ".join(verdict(comparisons(results)[0]))


@pytest.mark.parametrize("seeds", [1, 3])
def test_an_old_folder_claims_no_lead_within_its_gaps(folder, seeds):
    # On a grid of 10, a is seen at 20 s and b at 22 s; truly b is first, at 12.1 s against 19 s.
    results = folder(study(seeds, 10, a=(1, falling(19)), b=(1.1, falling(11))), exact_targets=False)
    rows = results.summary()
    assert rows[["rounds_to_target_low", "rounds_to_target_high"]].to_numpy().tolist() == [[11, 20]] * 2
    assert (rows["time_to_target_low"] <= [19, 12.1]).all()
    lead = results.speedup("b").iloc[0]
    assert lead["low"] < 12.1 / 19 < 1 < lead["high"]
    assert lead["wins"] == 0
    assert said(results).startswith("No winner: the evaluations are too far apart")
    assert sweep_verdict(comparisons(results)) == ""


def test_a_lead_wider_than_the_gaps_stands(folder):
    results = folder(study(3, 10, a=(1, falling(19)), b=(1, falling(39))), exact_targets=False)
    assert results.speedup("b", "rounds").iloc[0][["low", "high", "wins"]].tolist() == pytest.approx(
        [31 / 20, 40 / 11, 3]
    )
    assert results.speedup("b").iloc[1][["speedup", "low", "high"]].tolist() == [1, 1, 1]
    assert "unlikely to be chance" in said(results)


def test_the_scenarios_own_target_is_exact_however_it_is_asked_for(folder):
    results = folder(study(2, 10, a=(1, falling(13))))
    columns = ["time_to_target", "time_to_target_low", "time_to_target_high"]
    assert results.summary({"train_loss": 0.5})[columns].to_numpy().tolist() == [[13, 13, 13]]
    assert results.summary({"train_loss": 0.51})[columns].to_numpy().tolist() == [[20, 10, 20]]


@pytest.mark.parametrize("method", [{"cohort": 2}, {"algorithm": "fedbuff", "concurrency": 4, "buffer": 2}])
def test_a_target_chosen_afterwards_brackets_what_every_round_shows(simulate, method):
    scenario = {"clients": 6, "seeds": 2, "problem": {"data": "digits"}, "methods": {"m": method}}
    scenario |= {"fleet": {"compute": {"kind": "exponential", "mean": 1}}, "stop": {"rounds": 28}}
    fine, coarse = (simulate(scenario | {"evaluate": {"every": every}}).reprice(random=0.3) for every in (1, 7))
    for threshold in (2.25, 2.1, 2.0):
        true, found = (results.to_target({"train_loss": threshold}) for results in (fine, coarse))
        assert true["reached"].all()
        for measure in ("time", "cost", "rounds", "bytes"):
            assert true[measure].between(found[f"{measure}_earliest"] - 1e-9, found[f"{measure}_latest"] + 1e-9).all()
        assert (found[["time_earliest", "cost_earliest"]] > 0).all(axis=None)


@pytest.mark.parametrize("seeds", [1, 5, 8])
def test_a_method_that_the_budget_cut_off_is_not_beaten(folder, seeds):
    results = folder(study(seeds, slow=(3, falling(30)), quick=(0.1, falling(60))), stop={"rounds": 40}, costs=FREE)
    assert said(results) == (
        "No winner: the budget stopped quick before slow reached the target. slow gets there in 90 s, "
        "and quick stopped after 4 s. To compare them by time, make `stop.time` the only budget."
    )
    assert main_table(comparisons(results)[0]).rows[1][1] == "> 4"
    assert np.isnan(results.speedup("quick")["speedup"][0])


def test_a_method_that_ran_for_longer_and_missed_is_beaten(folder):
    results = folder(study(a=(1, falling(10)), b=(1, falling(60))), stop={"rounds": 40})
    assert "only method to get there on most seeds, and is at least 4.00 times faster than b" in said(results)


def test_final_metrics_are_not_compared_across_unequal_times(folder):
    text = said(folder(study(slow=(4, falling(20)), quick=(1, falling(30))), target=None, stop={"cost": 40}))
    assert "For equal cost, slow ends best, at a median of 0.125." in text
    assert "do not compare by time: the budget stopped quick after 40 s and slow after 160 s" in text
    assert "the median is 1 for slow and 0.25 for quick" in text
    assert "quick ends with the best" in said(folder(study(slow=(4, falling(30)), quick=(1, falling(20))), target=None))


def test_a_method_that_loses_the_target_does_not_lead(folder):
    unstable = (1, [2, 1, 0.4, 0.3, 0.4, 0.8, 1.2, 1.5, 1.6, 1.7])
    results = folder(study(unstable=unstable, steady=(1, falling(6, 9))))
    assert said(results) == (
        "steady reaches the target in 6 s. unstable touches the target in 2 s but loses it on 3 of 3 seeds, "
        "ending at a median train_loss of 1.7, so it is not ranked."
    )
    table = main_table(comparisons(results)[0])
    assert [row[table.header.index("lost")] for row in table.rows] == ["3/3", "0/3"]
    assert results.speedup("steady").iloc[0][["wins", "lost"]].tolist() == [0, 3]
    assert said(folder(study(unstable=unstable))).startswith("No method reached the target and kept it")


def test_seeds_that_start_at_the_target_count_in_neither_table_nor_verdict(folder):
    results = folder(study(4, a=(1, lambda seed: falling(4 * seed)), b=(1, lambda seed: falling(2 * seed))))
    assert results.summary()["time_to_target"].tolist() == pytest.approx([384 ** (1 / 3), 48 ** (1 / 3)])
    assert "That is 2.00 times faster" in said(results)
    assert "met at the start on 1 of 4 seeds" in said(results)
    assert said(folder(study(a=(1, falling(0)), b=(2, falling(0))))).startswith("Every seed starts at the target")


def test_cost_is_judged_only_where_it_has_prices_and_a_clear_leader(folder):
    tables = study(quick=(1, falling(20)), frugal=(5, falling(10)))
    assert "By cost, frugal leads: 10 against 20." in said(folder(tables))
    assert "By cost" not in said(folder(tables, costs=FREE))
    assert "By cost" not in said(folder(study(a=(1, falling(20)), b=(5, lambda seed: falling(10 + 9 * seed)))))


def test_unlike_rounds_are_compared_by_reply(simulate):
    methods = {"sync": {"cohort": 8}, "async": {"algorithm": "fedasync", "concurrency": 2}}
    scenario = {"clients": 8, "payload": 1, "fleet": {"compute": 1}, "methods": methods, "stop": {"time": 10}}
    results = simulate(scenario, timing_only=True)
    assert results.summary()[["time_per_round", "time_per_reply"]].to_numpy().tolist() == [[1, 0.125], [0.5, 0.5]]
    assert said(results).startswith("sync takes 125 ms for each reply that it uses. That is 4.00 times the throughput")
    assert results.speedup("async")["speedup"].tolist() == [4, 1]


def test_curves_resolve_early_training_and_mark_what_was_not_evaluated(folder):
    tables = study(1, a=(1, 1 / np.arange(1, 4002)))
    kept = {0, *np.geomspace(1, 4000, 170).round()}
    curve = folder(tables | {"metrics": [row for row in tables["metrics"] if row["round"] in kept]}).curves()
    assert curve["measured"].all()
    assert set(range(1, 20)) <= set(curve["time"].astype(int))
    np.testing.assert_allclose(curve["train_loss"], 1 / (curve["time"].astype(int) + 1), rtol=0.05)
    results = folder(study(1, 1000, a=(1, 1 / np.arange(1, 4002))))
    curve = results.curves().set_index("time")
    assert curve.loc[[0, 900, 1000], "measured"].tolist() == [True, False, True]
    assert curve.loc[900, "train_loss"] < 0.2
    assert "not evaluated" in [text.get_text() for text in results.plot.curves().legends[0].texts]


def test_tuned_settings_and_unequal_treatment_are_shown(simulate):
    methods = {"a": {"tune": {"lr": [0.01, 0.1, 0.5]}}, "b": {"tune": {"lr": [0.01, 0.1]}}, "scaffold": {}}
    scenario = {"clients": 2, "problem": {"data": "digits"}, "methods": methods, "stop": {"rounds": 2}}
    results = simulate(scenario | {"defaults": {"prox": 0.1}, "tune": {"seeds": 1}})
    assert results.summary()["tuned"].fillna("").tolist() == ["lr: 0.5", "lr: 0.1", ""]
    assert tuning_table(comparisons(results)[0]).rows[::2] == [["a", "lr: 0.5", "3"], ["scaffold", "not tuned", "0"]]
    notes = " ".join(study_notes(results))
    for words in (
        "covers a and b but not scaffold",
        "3 for a and 2 for b",
        "`prox` in `defaults` does not reach scaffold",
    ):
        assert words in notes


def test_latex_spells_names_in_ascii():
    assert escape("µ=μ é² 中") == r"\ensuremath{\mu}=\ensuremath{\mu} \'{e}\textsuperscript{2} [U+4E2D]"


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")
def test_any_name_compiles_in_latex(tmp_path):
    codes = [*range(0x500), *range(0x1E00, 0x2300), 0x4E2D, 0xFB01, 0xFF05, 0xFF3C, 0x1D6FC, 0x1F600]
    names = ["".join(map(chr, codes[start : start + 100])) for start in range(0, len(codes), 100)]
    table = latex_table(TextTable("μ ≤ ½ é", ["method", "η"], [[name, "1"] for name in names]), "σ₀")
    page = r"\documentclass{article}\usepackage{booktabs}\begin{document}" + table + r"\end{document}"
    (tmp_path / "paper.tex").write_text(page, encoding="ascii")
    done = subprocess.run(["pdflatex", "-halt-on-error", "paper.tex"], cwd=tmp_path, capture_output=True, input=b"")
    assert done.returncode == 0, done.stdout[-800:]


def test_a_streak_that_the_budget_cut_short_is_no_defeat(simulate):
    methods = {"quick": {"cohort": 5, "lr": 1, "local_steps": 100}, "slow": {"cohort": 2, "lr": 0.1, "local_steps": 2}}
    scenario = {"clients": 20, "seeds": 2, "problem": {"data": "digits"}, "fleet": {"compute": "100ms/step"}}
    results = simulate(
        scenario | {"methods": methods, "stop": {"time": 95}, "target": {"train_loss": 0.7, "sustain": 10}}
    )
    assert said(results).startswith("No winner: quick met the target before slow")
