"""The same app with a legacy `Strategy` and a `NumPyClient`."""

import torch
from flwr.client import ClientApp, NumPyClient
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerApp, ServerAppComponents, ServerConfig, strategy

from digits import task


def weights(model):
    return [each.numpy() for each in model.state_dict().values()]


class Client(NumPyClient):
    def __init__(self, context):
        place, self.config, self.model = context.node_config, context.run_config, task.make_model()
        self.loaders = task.load_data(place["partition-id"], place["num-partitions"], self.config["batch-size"])

    def load(self, parameters):
        self.model.load_state_dict(dict(zip(self.model.state_dict(), map(torch.tensor, parameters), strict=True)))

    def get_parameters(self, config):
        return weights(self.model)

    def fit(self, parameters, config):
        self.load(parameters)
        epochs, lr = self.config["local-epochs"], self.config["learning-rate"]
        loss = task.train(self.model, self.loaders[0], epochs, lr, config.get("proximal_mu", 0))
        return weights(self.model), len(self.loaders[0].dataset), {"train_loss": loss}

    def evaluate(self, parameters, config):
        self.load(parameters)
        loss, accuracy = task.score(self.model, self.loaders[1])
        return loss, len(self.loaders[1].dataset), {"accuracy": accuracy}


def server_fn(context):
    config, first = context.run_config, ndarrays_to_parameters(weights(task.make_model()))
    plain = strategy.FedAvg(fraction_fit=config["fraction-train"])
    chosen = {
        "fedavg": plain,
        "fedadam": strategy.FedAdam(initial_parameters=first, eta=0.05),
        "fedprox": strategy.FedProx(proximal_mu=0.1),
        "server-dp": strategy.DifferentialPrivacyServerSideFixedClipping(plain, 0.01, 2.0, 4),
    }[config["strategy"]]
    return ServerAppComponents(strategy=chosen, config=ServerConfig(num_rounds=config["num-server-rounds"]))


server = ServerApp(server_fn=server_fn)
client = ClientApp(client_fn=lambda context: Client(context).to_client())
