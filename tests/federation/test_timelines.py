"""Timelines worked by hand."""

import numpy as np
import pytest

import fedsim_des as fd


def test_a_round_closes_on_its_slowest_client_to_the_nanosecond(timeline):
    fleet = {"compute": ["20ms/step", "3ms/step"], "download": "8Mbit/s", "upload": ["2s", "1.000000001s"]}
    results = timeline(fleet | {"latency": "7ns"}, {"rounds": 2}, {"local_steps": 10}, clients=2)
    ticks = np.round(results.jobs[["start", "download_end", "compute_end", "end"]].to_numpy() * 1e9)
    first = np.array(
        [[0, 1_000_000_007, 1_200_000_007, 3_200_000_014], [0, 1_000_000_007, 1_030_000_007, 2_030_000_015]]
    )
    assert ticks.tolist() == [*first.tolist(), *(first + 3_200_000_014).tolist()]
    assert results.contacts[["round", "slowest", "clients"]].to_numpy().tolist() == [[1, 0, 2], [2, 0, 2]]
    assert results.runs["bytes"].item() == 8e6
    assert results.runs["mean_concurrency"].item() == pytest.approx((3.2 + 2.03) / 3.2)


def test_aggregation_time_separates_rounds(timeline):
    results = timeline({"compute": 1}, {"rounds": 3}, clients=2, server={"aggregation_time": "250ms"})
    assert results.contacts["start"].tolist() == [0, 1.25, 2.5]
    assert results.runs["time"].item() == 3.75


def test_a_time_budget_cuts_the_open_round(timeline):
    results = timeline({"compute": [1, 4]}, {"time": 10}, clients=2)
    assert results.runs[["rounds", "time", "status"]].to_numpy().tolist() == [[2, 10, "budget"]]
    last = results.jobs.query("round == 3")
    assert last[["end", "outcome", "weight"]].to_numpy().tolist() == [[9, "unfinished", 0], [10, "unfinished", 0]]
    assert results.metrics["time"].max() == 8


def test_a_round_that_ends_on_the_budget_counts(timeline):
    results = timeline({"compute": 2}, {"time": 6}, clients=2)
    assert results.runs[["rounds", "cost"]].to_numpy().tolist() == [[3, 3]]


def test_contacts_are_priced_by_strategy_and_split_by_capacity(simulate):
    methods = {"all": {"sampler": "full"}, "uniform": {"cohort": 2}, "weighted": {"cohort": 2, "sampler": "weighted"}}
    costs = {"arbitrary": 4, "random": 1.5, "capacity": 2}
    scenario = {"clients": 5, "fleet": {"compute": [1, 2, 3, 4, 5]}, "costs": costs, "methods": methods}
    results = simulate(scenario | {"defaults": {"local_steps": 7}, "stop": {"rounds": 2}}, timing_only=True)
    runs = results.runs.set_index("method")
    assert runs["cost"].to_dict() == {"all": 24, "uniform": 3, "weighted": 8}
    assert runs["local_cost"].to_dict() == {"all": 42, "uniform": 14, "weighted": 14}
    assert results.contacts.query("method == 'all'")["end"].tolist() == [2, 6, 11, 13, 17, 22]


def test_a_contact_beyond_the_cost_budget_is_not_made(timeline):
    results = timeline({"compute": 1}, {"cost": 3.05}, {"cohort": 1}, clients=3, costs={"random": 0.1})
    assert results.runs["rounds"].item() == 30


@pytest.mark.parametrize(("budget", "rounds"), [({"energy": "25J"}, 3), ({"bytes": "4MB"}, 2), ({"money": 10}, 2)])
def test_energy_bytes_and_money_are_budgets(timeline, budget, rounds):
    fleet = {"compute": 5, "power": {"compute": "2W"}, "price": {"per_second": 1}}
    assert timeline(fleet, budget, clients=1).runs["rounds"].item() == rounds


def test_a_job_exactly_on_the_deadline_is_used_and_a_later_one_never(timeline):
    results = timeline({"compute": [7, 5]}, {"rounds": 2}, {"deadline": 5}, clients=2)
    assert results.jobs[["outcome", "end", "weight"]].to_numpy().tolist() == [
        ["late", 5, 0],
        ["used", 5, 1],
        ["late", 10, 0],
        ["used", 10, 1],
    ]


def test_scheduled_deadlines(timeline):
    results = timeline({"compute": 100}, {"rounds": 3}, {"deadline": ["20s", "39s"]}, clients=1)
    assert results.contacts["end"].tolist() == [20, 59, 98]


def test_a_late_job_left_to_finish_keeps_its_client_busy(timeline):
    results = timeline({"compute": [1, 3.5]}, {"rounds": 4}, {"deadline": 2, "late": "finish"}, clients=2)
    slow = results.jobs.query("client == 1")
    assert slow[["start", "end", "outcome"]].to_numpy().tolist() == [[0, 3.5, "late"], [4, 6, "late"]]
    assert results.contacts["end"].tolist() == [2, 3, 4, 6]


def test_a_quantile_deadline_settles_on_the_quantile(timeline):
    fleet = {"compute": {"kind": "exponential", "mean": 1, "per": "job"}}
    method = {"deadline": {"kind": "quantile", "quantile": 0.7}}
    jobs = timeline(fleet, {"rounds": 300}, method, clients=20).jobs.query("round > 30")
    assert (jobs["outcome"] == "used").mean() == pytest.approx(0.7, abs=0.04)


def test_over_selection_closes_on_the_first_replies(timeline):
    results = timeline({"compute": [4, 1, 3, 2]}, {"rounds": 1}, {"cohort": 2, "over_selection": 2}, clients=4)
    assert results.jobs["outcome"].tolist() == ["late", "used", "late", "used"]
    assert results.runs["time"].item() == 2


def test_ties_under_over_selection_favour_no_client(timeline):
    jobs = timeline({"compute": 1}, {"rounds": 400}, {"cohort": 2, "over_selection": 2}, clients=4).jobs
    used = jobs.query("outcome == 'used'")
    assert (used.groupby("round").size() == 2).all()
    assert used.groupby("client").size().between(160, 240).all()


def test_a_round_below_its_quorum_is_wasted(timeline):
    results = timeline({"compute": [1, 9]}, {"rounds": 1}, {"deadline": 5, "quorum": 2}, clients=2)
    assert results.jobs["outcome"].tolist() == ["late", "late"]
    assert results.runs["time"].item() == 5


def test_partial_work_fits_the_deadline(timeline):
    fleet = {"compute": ["0.1s/step", "1s/step"], "download": 1, "upload": 1}
    results = timeline(fleet, {"rounds": 1}, {"deadline": 5.5, "partial_work": True, "local_steps": 10}, clients=2)
    assert results.jobs[["steps", "end", "outcome"]].to_numpy().tolist() == [[10, 3, "used"], [3, 5, "used"]]


def test_discarded_work_still_counts_its_energy_and_bytes(timeline):
    fleet = {"compute": 10, "upload": 4, "power": {"compute": "2W", "upload": "1W"}}
    fleet = [fleet | {"count": 1}, {"count": 1, "compute": 4, "power": {"compute": 0}}]
    jobs = timeline(fleet, {"rounds": 5}, {"deadline": 5, "late": "finish"}).jobs
    assert jobs.query("client == 0").iloc[0][["outcome", "energy", "bytes_up"]].tolist() == ["late", 24, 1e6]


def test_the_server_learns_of_a_death_only_after_detection_or_its_deadline(timeline):
    fleet = {"compute": 10, "availability": {"kind": "windows", "online": [[0, 3], [100, 200]]}}
    detected = timeline(fleet, {"rounds": 1}, clients=1, server={"detect_after": 4})
    assert detected.jobs[["end", "outcome"]].to_numpy().tolist() == [[3, "dropped"]]
    assert detected.runs["time"].item() == 7
    cut = timeline(fleet, {"rounds": 1}, {"deadline": 5}, clients=1, server={"detect_after": 4})
    assert cut.jobs[["end", "outcome"]].to_numpy().tolist() == [[3, "dropped"]]
    assert cut.runs["time"].item() == 5


ASYNC = [{"algorithm": "fedasync", "concurrency": 2}, {"algorithm": "fedbuff", "concurrency": 2, "buffer": 3}]


@pytest.mark.parametrize("method", [{}, *ASYNC])
def test_the_clock_jumps_to_the_first_client_online_or_the_run_stalls(timeline, method):
    fleet = {"compute": 1, "availability": {"kind": "windows", "online": [[1000, 1010]]}}
    results = timeline(fleet, {"rounds": 1000}, method, clients=2)
    assert results.jobs["start"].min() == 1000
    assert results.runs["status"].item() == "stalled"
    assert "online" in results.runs["reason"].item()


@pytest.mark.parametrize(
    ("fleet", "stop", "method"),
    [
        ({"compute": 1, "dropout": {"probability": 1}}, {"rounds": 1}, ASYNC[0]),
        ({"upload": {"kind": "steps", "points": [[0, "1Mbit/s"], [1, "0Mbit/s"]]}}, {"rounds": 1}, {}),
        ({"compute": [0, 1]}, {"time": 5}, {"cohort": 1, "sampler": {"kind": "fixed", "probabilities": [1, 0]}}),
    ],
)
def test_waiting_for_what_cannot_come_ends_as_stalled(timeline, fleet, stop, method):
    assert timeline(fleet, stop, method, clients=2).runs["status"].item() == "stalled"


def test_the_asynchronous_clock(timeline):
    jobs = timeline({"compute": [1, 2.5]}, {"rounds": 7}, ASYNC[0], clients=2).jobs.query("outcome == 'used'")
    assert sorted(jobs["end"]) == [1, 2, 2.5, 3, 4, 5, 5]
    assert jobs.query("client == 1")["staleness"].tolist() == [2, 2]


def test_all_replies_of_an_instant_are_taken_before_the_next_jobs_are_sent(timeline):
    results = timeline({"compute": 1}, {"time": 3}, ASYNC[0], clients=2)
    assert results.contacts["clients"].tolist() == [2, 2, 2]


def test_an_idle_client_comes_back_with_no_staleness(timeline):
    early, later = ({"kind": "windows", "online": [window]} for window in ([0, 10], [10, 20]))
    fleet = [{"count": 1, "compute": 1, "availability": windows} for windows in (early, later)]
    jobs = timeline(fleet, {"rounds": 11}, ASYNC[0]).jobs.query("client == 1 and outcome == 'used'")
    assert jobs[["round", "staleness"]].to_numpy().tolist() == [[11, 0]]


def test_every_reply_that_ties_with_the_time_budget_counts(timeline):
    assert timeline({"compute": [1, 2.5]}, {"time": 5}, ASYNC[0], clients=2).runs["rounds"].item() == 7


@pytest.mark.parametrize(
    ("fleet", "method", "words"),
    [({"compute": [0, 1]}, ASYNC[0], "no delays"), ({"compute": "1ms/sample"}, {"batch_size": "full"}, "`problem`")],
)
def test_a_timeline_that_would_be_invented_is_refused(timeline, fleet, method, words):
    with pytest.raises(ValueError, match=words):
        timeline(fleet, {"time": 5}, method, clients=2)


def test_without_a_payload_bytes_are_missing(timeline):
    results = timeline({"upload": 1}, {"rounds": 2}, clients=2, payload=None)
    assert results.jobs["bytes_up"].isna().all()
    assert results.summary()["method"].tolist() == ["m"]


class Race(fd.Algorithm):
    """Takes the first reply, and cancels the others."""

    def reads_numbers(self):
        return False

    async def step(self, state, fed):
        sent = fed.send(fed.everyone(), fd.Loss(state.x))
        first = fed.receive()
        await fed.use([first])
        for reply in sent:
            if reply is not first:
                fed.cancel(reply.client)
        return state


def test_a_job_that_ties_with_the_one_received_can_be_cancelled(timeline):
    jobs = timeline({"compute": [1, 1, 5]}, {"rounds": 2}, {"algorithm": Race}, clients=3).jobs
    assert jobs["outcome"].tolist() == ["used", "late", "late"] * 2
    assert jobs["end"].tolist() == [1, 1, 1, 2, 2, 2]


def test_a_synchronisation_passes_over_offline_clients_and_returns_to_them(timeline):
    away = {"count": 3, "compute": 1, "availability": {"kind": "windows", "online": [[10, None]]}}
    jobs = timeline([away, {"compute": 1}], {"rounds": 1}, {"algorithm": "gd"}, clients=8, costs={"capacity": 2}).jobs
    starts = dict(zip(jobs["client"], jobs["start"], strict=True))
    assert starts == {3: 0, 4: 0, 5: 1, 6: 1, 7: 2, 0: 10, 1: 10, 2: 11}
