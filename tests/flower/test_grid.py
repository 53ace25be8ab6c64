"""Timelines worked by hand. The apps assert what they see, and a failed assertion crashes the run."""

from textwrap import dedent, indent

import pytest

pytest.importorskip("flwr")

LATE = {"kind": "windows", "online": [["10.5s", "1000s"]]}
LEGACY = """
from flwr.client import NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig, strategy
from flwr.server.workflow import DefaultWorkflow

class Adding(NumPyClient):
    def fit(self, parameters, config):
        return [parameters[0] + 1], 1, {}

client = ClientApp(lambda context: Adding().to_client())
first = ndarrays_to_parameters([np.zeros(1)])
chosen = strategy.FedAvg(fraction_evaluate=0, min_available_clients=3, initial_parameters=first)
"""


@pytest.fixture
def serve(simulate, toy):
    """Runs the body of a server's main function on three clients, whose jobs take 1, 2 and 5 seconds."""

    def run(body, **scenario):
        head = "@server.main()\ndef main(grid, context):\n    nodes = grid.get_node_ids()\n"
        app = toy(head + indent(dedent(body), "    "))
        return simulate({"clients": 3, "fleet": {"compute": [1, 2, 5]}, "methods": {"app": app}} | scenario)

    return run


def rows(results, *columns):
    return results.jobs.sort_values(["start", "client"])[list(columns)].to_numpy().tolist()


def test_a_job_that_timed_out_runs_on_and_delays_its_nodes_next(serve):
    results = serve("FedAvg(fraction_evaluate=0).start(grid, model(), 2, timeout=3)")
    assert results.metrics["time"].tolist() == [0, 3, 6]
    assert rows(results, "client", "start", "end", "outcome") == [
        *([0, 0, 1, "used"], [1, 0, 2, "used"], [2, 0, 5, "late"]),
        *([0, 3, 4, "used"], [1, 3, 5, "used"], [2, 5, 6, "unfinished"]),
    ]


@pytest.mark.parametrize("pause", ["time.sleep(0.25)", "pass"])
def test_an_asynchronous_app_makes_a_round_of_each_new_model(serve, pause):
    results = serve(f"""
        waiting, heard = set(grid.push_messages(job(node) for node in nodes)), []
        while len(heard) < 6:
            for reply in grid.pull_messages(waiting):
                heard.append((time.time(), reply.content["metrics"]["partition"], reply.content["metrics"]["done"]))
                waiting.remove(reply.metadata.reply_to_message_id)
                if len(heard) < 6:
                    waiting.update(grid.push_messages([job(reply.metadata.src_node_id, len(heard) // 2)]))
            if len(heard) < 6:
                {pause}
        assert heard == [(1, 0, 1), (2, 1, 1), (2, 0, 2), (3, 0, 3), (4, 1, 2), (4, 0, 4)], heard
    """)
    assert results.metrics["time"].tolist() == [0, 2, 3, 4]


def test_the_model_is_the_last_that_was_sent(serve):
    results = serve("""
        for value, _ in enumerate(grid.send_and_receive(job(node) for node in nodes), 1):
            grid.push_messages([job(nodes[0], value)])
    """)
    assert results.model("app")["0"] == 3


def test_a_main_function_reports_its_own_evaluation_in_a_result(serve):
    results = serve("""
        from flwr.serverapp.strategy import Result
        result = Result()
        for version in range(3):
            result.evaluate_metrics_serverapp[version] = MetricRecord({"accuracy": version / 4})
            grid.send_and_receive([job(nodes[1], version)])
    """)
    assert results.metrics[["time", "test_accuracy"]].dropna().to_numpy().tolist() == [[0, 0], [2, 0.25], [4, 0.5]]


def test_dates_and_timers_follow_the_simulated_clock(simulate, toy):
    app = toy("""
        import datetime as dt, timeit
        from datetime import datetime

        @server.main()
        def main(grid, context):
            began, timer = datetime.now(), timeit.default_timer()
            grid.send_and_receive([job(2)])
            assert (dt.datetime.now() - began, timeit.default_timer() - timer) == (dt.timedelta(seconds=7), 7)
            assert isinstance(began, datetime) and began.year > 2000
    """)
    assert simulate({"clients": 1, "fleet": {"compute": 7}, "methods": {"app": app}}).runs["time"][0] == 7


def test_messages_queue_expire_and_are_copies(serve):
    serve("""
        batch = [job(nodes[1], 7), job(nodes[1], ttl=1), job(nodes[1]), job(99)]
        ids = grid.push_messages(batch)
        batch[0].content["arrays"]["0"].data = b""
        began = time.monotonic()
        while time.monotonic() < began + 4:
            pass
        nobody, expired, first, second = grid.pull_messages(ids)
        assert (nobody.error.code, expired.error.code) == (5, 3)
        assert first.content["arrays"]["0"].numpy() == 7
        assert (second.metadata.created_at, second.content["metrics"]["done"]) == (4, 2)
        assert not grid.pull_messages(ids)
    """)


def test_a_dropout_is_an_error_reply_once_noticed_and_leaves_no_state(serve):
    away = {"kind": "windows", "online": [["0s", "1s"], ["10s", "100s"]]}
    results = serve(
        """
        (lost,) = grid.send_and_receive([job(nodes[0])])
        assert (time.time(), lost.error.code, grid.get_node_ids()) == (4, 5, [])
        assert grid.send_and_receive([job(nodes[0])])[0].has_error()
        time.sleep(6)
        assert grid.send_and_receive([job(nodes[0])])[0].content["metrics"]["done"] == 1
        """,
        clients=1,
        fleet={"compute": 2, "availability": away},
        server={"detect_after": 3},
    )
    assert rows(results, "start", "end", "outcome") == [[0, 1, "dropped"], [10, 12, "used"]]


@pytest.mark.parametrize(
    ("server", "start"),
    [
        ("server.main()(lambda grid, _: FedAvg(1, 0, min_available_nodes=3).start(grid, model(), 2))", 11),
        (LEGACY + "server = ServerApp(strategy=chosen, config=ServerConfig(2))", 10.5),
        (
            LEGACY
            + "server.main()(lambda grid, c: DefaultWorkflow()(grid, LegacyContext(c, ServerConfig(2), chosen)))",
            10.5,
        ),
    ],
    ids=["polling", "legacy", "workflow"],
)
def test_strategies_wait_for_nodes_on_the_simulated_clock(simulate, toy, server, start):
    fleet = [{"count": 2, "compute": 2}, {"count": 1, "compute": 2, "availability": LATE}]
    results = simulate({"fleet": fleet, "methods": {"app": (app := toy(server))}})
    assert results.metrics["time"].tolist() == [0, start + 2, start + 4]
    assert results.model("app")["0"] == (0 if start == 11 else 2)
    (run,) = simulate({"fleet": fleet[:1], "methods": {"app": app}, "stop": {"time": "1000h"}}).runs.itertuples()
    # With too few nodes, a legacy strategy gives up waiting after a day.
    assert (run.status, run.time) == (("stalled", 0) if start == 11 else ("budget", 2 * 86_402))


def test_a_budget_unwinds_the_app(serve, tmp_path):
    body = f"""
        try:
            FedAvg(fraction_evaluate=0).start(grid, model(), 100)
        finally:
            open({str(tmp_path / "unwound")!r}, "a").write("x")
    """
    assert serve(body, stop={"time": 12}).runs.loc[0, ["rounds", "time"]].tolist() == [2, 12]
    assert serve(body, stop={"rounds": 3}, server={"aggregation_time": 1}).runs["time"][0] == 18
    assert (tmp_path / "unwound").read_text() == "xx"


def test_a_client_takes_the_fleets_time_and_not_its_sleeps(simulate, toy):
    client = "client.train()(lambda message, context: time.sleep(1000) or answer(message))"
    app = toy("server.main()(lambda grid, _: FedAvg(1, 0).start(grid, model(), 1))", client, "local-epochs = 3")
    assert simulate({"clients": 2, "fleet": {"compute": "1s/sample"}, "methods": {"app": app}}).runs["time"][0] == 30


def test_an_app_that_keeps_sending_to_an_offline_node_gets_there(serve):
    results = serve(
        "while grid.send_and_receive([job(2)])[0].has_error(): pass",
        clients=1,
        fleet={"compute": 2, "availability": LATE},
    )
    assert results.runs["time"][0] == pytest.approx(12.5, abs=0.1)


def test_secure_aggregation_takes_four_exchanges_and_trains_in_one(simulate, toy):
    server = """
from flwr.client.mod import secaggplus_mod
from flwr.server.workflow import SecAggPlusWorkflow

client = ClientApp(lambda context: Adding().to_client(), mods=[secaggplus_mod])
workflow = DefaultWorkflow(SecAggPlusWorkflow(3, 2, max_weight=1))
server.main()(lambda grid, context: workflow(grid, LegacyContext(context, ServerConfig(2), chosen)))
"""
    fleet = {"compute": "2s/sample", "latency": 0.125}
    results = simulate({"clients": 3, "fleet": fleet, "methods": {"app": toy(LEGACY + server)}})
    assert results.metrics["time"].tolist() == [0, 3, 6]
    assert results.model("app")["0"].item() == pytest.approx(2, abs=1e-4)
