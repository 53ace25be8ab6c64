from flwr.app import ArrayRecord, ConfigRecord
from flwr.serverapp import ServerApp, strategy

from digits.task import make_model

app = ServerApp()


def choose(name, fraction, nodes):
    if name == "fedadam":
        return strategy.FedAdam(fraction_train=fraction, eta=0.05)
    if name == "fedprox":
        return strategy.FedProx(fraction_train=fraction, proximal_mu=0.1)
    plain = strategy.FedAvg(fraction_train=fraction)
    if name == "server-dp":
        return strategy.DifferentialPrivacyServerSideFixedClipping(plain, 0.01, 2.0, nodes)
    if name == "client-dp":
        return strategy.DifferentialPrivacyClientSideFixedClipping(plain, 0.01, 2.0, nodes)
    return plain


@app.main()
def main(grid, context):
    config = context.run_config
    choose(config["strategy"], config["fraction-train"], len(list(grid.get_node_ids()))).start(
        grid=grid,
        initial_arrays=ArrayRecord(make_model().state_dict()),
        train_config=ConfigRecord({"lr": config["learning-rate"]}),
        num_rounds=config["num-server-rounds"],
    )
