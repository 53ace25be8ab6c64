"""A Flower app that trains a logistic model of 1 MB, on the test bed and in the simulator alike."""

import time

import numpy as np
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg

from fedsim_des.flower.joblog import time_jobs

FEATURES, CLASSES, ROWS = 2500, 100, 4


class Client(NumPyClient):
    def __init__(self, node):
        self.node = node

    def fit(self, parameters, config):
        """It then sleeps until the time of the device that its node stands for is up."""
        steps, (weights,), node = config["local-steps"], parameters, self.node
        due = time.monotonic() + node.get("overhead", 0) + steps * node.get("step", 0)
        rng = np.random.default_rng(node["partition-id"])
        x, y = rng.standard_normal((ROWS, FEATURES), np.float32) / 50, rng.integers(CLASSES, size=ROWS)
        for _ in range(steps):
            odds = np.exp(x @ weights)
            error = odds / odds.sum(axis=1, keepdims=True)
            error[np.arange(ROWS), y] -= 1
            weights = weights - x.T @ (error / ROWS)
        time.sleep(max(0, due - time.monotonic()))
        return [weights], ROWS, {}


def server_fn(context):
    config = context.run_config
    first = np.random.default_rng(0).standard_normal((FEATURES, CLASSES), np.float32) / 100
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=config["nodes"],
        min_available_clients=config["nodes"],
        initial_parameters=ndarrays_to_parameters([first]),
        on_fit_config_fn=lambda round: {"local-steps": config["odd-steps" if round % 2 else "even-steps"]},
    )
    return ServerAppComponents(strategy=strategy, config=ServerConfig(config["rounds"]))


server = ServerApp(server_fn=server_fn)
client = ClientApp(lambda context: Client(context.node_config).to_client(), mods=[time_jobs])
