"""One run of the Flower app as a real deployment: Flower's gRPC server and clients, in the test bed's namespaces."""

import logging
import os
import subprocess
from importlib import import_module
from multiprocessing import get_context
from pathlib import Path

import pandas as pd

from benchmarks.testbed.network import Network, address, die_with_parent
from benchmarks.testbed.setting import Measured, Setting

FORK = get_context("fork")
PORT = 8080


def run(setting: Setting, config: dict[str, int], forwarder: Path, log: Path) -> None:
    """Call it in a process of its own. Flower is imported only once there is no way out."""
    die_with_parent()
    network = Network(setting, forwarder)
    # A gRPC client cannot choose its own address, which picks its link. So each has a route to a server address.
    ours = [f"10.0.0.{client + 2}" for client in range(setting.clients)]
    _ip(f"address add {host}/16 dev tun0" for host in ours)
    _ip([f"route add 10.0.1.0/24 dev tun0 congctl {setting.congestion}"])
    network.clients.enter()
    _ip(f"route add {host} dev tun0 src {address(i)} congctl {setting.congestion}" for i, host in enumerate(ours))
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        del os.environ[name]
    app = _app()
    clients = [
        FORK.Process(target=_client, args=(app, setting, config, client, host)) for client, host in enumerate(ours)
    ]
    for client in clients:
        client.start()
    network.server.enter()
    network.start_clock()
    _server(app, config, log)
    for client in clients:
        client.kill()
        client.join()
    jobs = pd.read_csv(log)
    if len(jobs["total_s"].dropna()) != setting.clients * setting.rounds:
        raise RuntimeError(f"jobs were lost: see {log}")
    jobs["start_s"] -= jobs["start_s"].min()
    jobs.round(4).to_csv(log, index=False)
    ends = (jobs["start_s"] + jobs["total_s"]).groupby(jobs["round"]).max().round(4).tolist()
    due = [setting.overhead[job.client] + job.steps * setting.step[job.client] for job in jobs.itertuples()]
    overrun = (jobs["compute_s"] - due).groupby(jobs["round"]).max().sum()
    lateness = network.close() | {"overrun_s": round(float(overrun), 4)}
    log.with_suffix(".json").write_text(Measured(setting, ends, lateness).line())
    os._exit(0)


def _ip(commands) -> None:
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands) + "\n", text=True, check=True)


def _app():
    import_module("fedsim_des.flower")  # It turns the telemetry off.
    app = import_module("benchmarks.testbed.flower_app.logistic")
    logging.getLogger("flwr").setLevel(logging.ERROR)
    return app


def _server(app, config: dict[str, int], log: Path) -> None:
    from flwr.app import Context, RecordDict
    from flwr.server import start_server

    from fedsim_des.flower.joblog import logged_clients

    parts = app.server_fn(Context(0, 0, {}, RecordDict(), config))
    manager = logged_clients(log)
    start_server(server_address=f"0.0.0.0:{PORT}", config=parts.config, strategy=parts.strategy, client_manager=manager)


def _client(app, setting: Setting, config: dict[str, int], client: int, server: str) -> None:
    """`start_client` itself takes no ClientApp, and so no mods."""
    from flwr.app import Context, RecordDict
    from flwr.compat.client.app import start_client_internal
    from threadpoolctl import threadpool_limits

    die_with_parent()
    threadpool_limits(1)
    node = {"partition-id": client, "overhead": setting.overhead[client], "step": setting.step[client]}
    own = Context(0, client, node, RecordDict(), config)
    start_client_internal(
        server_address=f"{server}:{PORT}",
        node_config={},
        load_client_app_fn=lambda *_: lambda message, context: app.client(message, own),
        insecure=True,
    )
