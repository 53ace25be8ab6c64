"""Calibration recovers known fleets from their logs, and says what a log leaves open."""

import numpy as np
import pandas as pd
import pytest
from ruamel.yaml import YAML
from typer.testing import CliRunner

import fedsim_des as fd
from fedsim_des.calibration.log import read_log
from fedsim_des.cli import app
from fedsim_des.core.units import parse_quantity

FLEET = {
    "compute": ["10ms/step", "25ms/step", "40ms/step"],
    "overhead": ["0.5s", "0.2s", "0.9s"],
    "download": ["20Mbit/s", "8Mbit/s", "50Mbit/s"],
    "upload": ["5Mbit/s", "2Mbit/s", "10Mbit/s"],
}
LATENCY = ["35ms", "10ms", "70ms"]


@pytest.fixture
def simulate(tmp_path_factory):
    def run(keys, payload="300kB", steps=20, rounds=6, cohort=3, **method):
        method = {"algorithm": "fedavg", "sampler": "uniform", "cohort": cohort} | method
        scenario = {"clients": 3, "seeds": 1, "payload": payload, "stop": {"rounds": rounds}} | keys
        scenario["methods"] = {"it": {key: value for key, value in method.items() if value} | {"local_steps": steps}}
        return fd.run(scenario, tmp_path_factory.mktemp("run"), timing_only=True, report=False, workers=1)

    return run


def as_log(results):
    jobs = results.jobs.query("outcome == 'used'")
    phases = np.diff(jobs[["start", "download_end", "compute_end", "end"]]).T
    kept = jobs[["client", "round", "steps", "bytes_down", "bytes_up"]]
    return kept.assign(**dict(zip(["download_s", "compute_s", "upload_s"], phases, strict=True)))


def by_hand(rounds=8, steps=(5, 20), sizes=(1e6,)):
    """Two clients with no latency: 0.5 s + 0.1 s a step, 8 and 4 Mbit/s; and twice as slow in everything."""
    rows = [
        {"client": name, "round": n, "steps": work, "bytes_down": size, "bytes_up": size}
        | {"download_s": slow * size / 1e6, "compute_s": slow * (0.5 + 0.1 * work), "upload_s": slow * size / 5e5}
        for n in range(rounds)
        for name, slow in (("pi-2", 1), ("pi-10", 2))
        for work, size in [(steps[n % len(steps)], sizes[n % len(sizes)])]
    ]
    log = pd.DataFrame(rows)
    return log.assign(total_s=log.filter(like="_s").sum(axis=1))


def values(fitted, key):
    written = [group.get(key, "0s") for group in fitted.keys["fleet"]]
    plain = [value["median"] if isinstance(value, dict) else value for value in written]
    return [float(parse_quantity(value, "s", "s/step", "s/sample", "B/s")) for value in plain]


def says(fitted, words):
    return any(words in note for note in fitted.notes)


def predicts(simulate, truth, fitted, within=0.02, **setting):
    real, predicted = (simulate(keys, **setting).runs["time"].item() for keys in (truth, fitted.keys))
    return predicted == pytest.approx(real, rel=within)


def test_a_log_worked_by_hand(tmp_path):
    by_hand().to_csv(tmp_path / "log.csv", index=False)
    result = CliRunner().invoke(app, ["calibrate", str(tmp_path / "log.csv")])
    assert YAML().load(result.stdout)["fleet"] == [
        {"name": "pi-2", "count": 1, "compute": "100ms/step", "overhead": "500ms"}
        | {"download": "8Mbit/s", "upload": "4Mbit/s"},
        {"name": "pi-10", "count": 1, "compute": "200ms/step", "overhead": "1000ms"}
        | {"download": "4Mbit/s", "upload": "2Mbit/s"},
    ]
    assert "2 held-out rounds" in result.stderr
    assert "0.0% in the mean" in result.stderr
    assert "Cannot tell latency from link rate" in result.stderr


def test_held_out_rounds_have_no_say_in_the_fit_that_they_score():
    log = by_hand()
    log.loc[log["round"] >= 6, log.filter(like="_s").columns] *= 2
    assert fd.calibrate(log).figures["mean_round_error"] == pytest.approx(-0.5)


def test_one_number_of_steps_needs_the_overhead():
    blind, told = (fd.calibrate(by_hand(steps=[10]), overhead=known) for known in (None, ["0.5s", 1]))
    assert values(blind, "compute") == pytest.approx([0.15, 0.3])
    assert values(told, "compute") == pytest.approx([0.1, 0.2])
    assert says(blind, "fixed overhead")
    assert not says(told, "fixed overhead")


def test_like_devices_with_unlike_data_show_the_overhead():
    log = pd.DataFrame({"client": range(5), "round": 1, "steps": 10, "samples": [100, 200, 300, 500, 900]})
    fitted = fd.calibrate(log.drop(columns="steps").assign(compute_s=2 + 0.01 * log["samples"]))
    assert values(fitted, "overhead") == pytest.approx([2] * 5)
    assert fitted.keys["fleet"][4]["compute"] == "10ms/sample"


@pytest.mark.parametrize("kept", [[], ["compute_s"], ["download_s"], ["compute_s", "upload_s"]])
def test_any_subset_of_times_predicts_the_total(kept):
    log = by_hand(12, sizes=(1e6, 3e6, 2e6))
    fitted = fd.calibrate(log.drop(columns=list({"download_s", "compute_s", "upload_s"} - set(kept))))
    compute, overhead, down, up = (values(fitted, key)[1] for key in ("compute", "overhead", "download", "upload"))
    assert (compute, overhead, 1 / down + 1 / up) == pytest.approx((0.2, 1, 6e-6), rel=0.005)


def test_time_outside_the_phases_is_overhead():
    log = by_hand()
    assert values(fd.calibrate(log.assign(total_s=log["total_s"] + 1)), "overhead") == pytest.approx([1.5, 2])


def test_a_long_log_is_searched_where_its_payload_changes():
    log = pd.concat([by_hand(200), by_hand(20, sizes=[1e5]).eval("round = round + 200")]).drop(columns="total_s")
    log[["download_s", "upload_s"]] += 0.1
    assert values(fd.calibrate(log, transport="ideal"), "latency") == pytest.approx([0.1, 0.1], rel=0.1)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(fd.InputError, match=r"cannot read .*none\.csv"):
        fd.calibrate(tmp_path / "none.csv")


def test_without_sizes_links_are_durations():
    log = by_hand().drop(columns=["bytes_down", "bytes_up"])
    assert [group["upload"] for group in fd.calibrate(log).keys["fleet"]] == ["2s", "4s"]
    assert values(fd.calibrate(log, payload="1MB"), "upload") == pytest.approx([5e5, 2.5e5])


def test_one_cubic_run_and_its_latency_predict_another_payload(simulate):
    truth = {"fleet": FLEET | {"latency": LATENCY}}
    log = as_log(simulate(truth))
    fitted = fd.calibrate(log, latency=LATENCY, overhead=FLEET["overhead"])
    assert values(fitted, "upload") == pytest.approx([5e6 / 8, 2e6 / 8, 10e6 / 8], rel=0.02)
    assert predicts(simulate, truth, fitted, payload="2MB", steps=3, cohort=2)


def test_bbr_shows_its_latency_in_the_first_round(simulate):
    truth = {"fleet": FLEET | {"latency": LATENCY, "transport": {"kind": "tcp", "congestion": "bbr"}}}
    fitted = fd.calibrate(as_log(simulate(truth, rounds=4)))
    assert fitted.keys["fleet"][0]["transport"] == truth["fleet"]["transport"]
    assert predicts(simulate, truth, fitted, 0.04, payload="3MB")


def test_two_runs_need_no_option(simulate):
    truth = {"fleet": FLEET | {"latency": LATENCY}}
    fitted = fd.calibrate(simulate(truth, rounds=2).folder, as_log(simulate(truth, "2MB", steps=60, rounds=2)))
    assert values(fitted, "latency") == pytest.approx([0.035, 0.01, 0.07], rel=0.1)
    assert predicts(simulate, truth, fitted, payload="40kB", steps=2)


def test_a_shared_link_shows_in_overlapping_transfers(simulate):
    truth = {"fleet": FLEET | {"download": "100Mbit/s"}, "server": {"egress": "12Mbit/s"}}
    fitted = fd.calibrate(*(as_log(simulate(truth, "2MB", rounds=3, cohort=cohort)) for cohort in (3, 2)))
    assert list(fitted.keys["server"]) == ["egress"]
    assert predicts(simulate, truth, fitted, payload="5MB", cohort=2)
    # The log shows only that a client has at least half of the 12 Mbit/s.
    assert values(fitted, "download") == pytest.approx([(6 * 12) ** 0.5 * 1e6 / 8] * 3, rel=0.02)


def test_one_cohort_on_a_full_link_is_said_to_hold_for_that_cohort_alone(simulate):
    alike = {"fleet": {"compute": "1s", "download": "100Mbit/s"}, "server": {"egress": "12Mbit/s"}}
    fitted = fd.calibrate(as_log(simulate(alike, "3MB")))
    assert says(fitted, "full egress of 12 Mbit/s would explain")
    assert says(fitted, "3.0 times as fast")
    assert not says(fd.calibrate(by_hand().assign(download_s=[1, 5] * 8).drop(columns="total_s")), "full egress")


def test_a_few_stragglers_give_a_range_for_their_chance():
    log = pd.DataFrame({"client": 0, "round": range(100), "compute_s": [1] * 50 + [5] * 2 + [1] * 48})
    assert says(fd.calibrate(log), "0.24% to 7.04%")  # Clopper and Pearson's interval for 2 of 100.


def test_an_asynchronous_log_has_its_starts_restored(simulate):
    results = simulate({"fleet": FLEET}, algorithm="fedbuff", sampler=None, cohort=None, concurrency=3, buffer=2)
    jobs = results.jobs.query("outcome == 'used'")
    assert read_log([as_log(results)]).jobs["start_s"].tolist() == pytest.approx(sorted(jobs["start"]))


def test_jitter_stragglers_and_dropouts():
    rng = np.random.default_rng(0)
    log = pd.DataFrame({"client": np.tile(range(4), 150), "round": np.repeat(range(150), 4), "steps": 10})
    seconds = rng.lognormal(-(0.1**2) / 2, 0.1, 600) * np.where(rng.random(600) < 0.1, 4, 1)
    group = fd.calibrate(log.assign(compute_s=np.where(rng.random(600) < 0.2, np.nan, seconds))).keys["fleet"][0]
    assert group["speed"]["sigma"] == pytest.approx(0.1, abs=0.02)
    assert group["stragglers"] == pytest.approx({"probability": 0.1, "slowdown": 4}, rel=0.25)
    assert group["dropout"]["probability"] == pytest.approx(0.2, abs=0.04)
    assert parse_quantity(group["compute"], "s/step") == pytest.approx(0.1, rel=0.03)


def test_a_slow_first_round_is_left_out():
    log = by_hand().drop(columns="total_s")
    log.loc[log["round"] == 0, "compute_s"] *= 1.3
    assert values(fd.calibrate(log), "overhead") == pytest.approx([0.5, 1])


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"compute_s": -1}, {}, "row 1, column 'compute_s'"),
        ({"compute_s": 900}, {}, "phases add up to more"),
        ({"client": None}, {}, "needs its client"),
        (dict.fromkeys(["download_s", "compute_s", "upload_s", "total_s"]), {}, "has no times"),
        ({"start_s": 0}, {}, "two jobs at once"),
        ({}, {"latency": [1, 2, 3]}, "one for each of the log's 2 clients"),
        ({}, {"egress": "20"}, "egress: expected a rate"),
        ({}, {"transport": {"congestion": "reno"}}, "cubic"),
    ],
)
def test_refusals(change, options, message):
    with pytest.raises(fd.InputError, match=message):
        fd.calibrate(by_hand().assign(**change), **options)
