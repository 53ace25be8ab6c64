from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.clientapp.mod import fixedclipping_mod

from digits import task


def clip_if_asked(message, context, call_next):
    if context.run_config["strategy"] == "client-dp":
        return fixedclipping_mod(message, context, call_next)
    return call_next(message, context)


app = ClientApp()


def prepare(message, context):
    model, place = task.make_model(), context.node_config
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model, *task.load_data(place["partition-id"], place["num-partitions"], context.run_config["batch-size"])


@app.train(mods=[clip_if_asked])
def train(message, context):
    model, loader, _ = prepare(message, context)
    config = message.content["config"]
    loss = task.train(model, loader, context.run_config["local-epochs"], config["lr"], config.get("proximal-mu", 0))
    metrics = MetricRecord({"train_loss": loss, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}), reply_to=message)


@app.evaluate()
def evaluate(message, context):
    model, _, loader = prepare(message, context)
    loss, accuracy = task.score(model, loader)
    metrics = MetricRecord({"eval_loss": loss, "eval_acc": accuracy, "num-examples": len(loader.dataset)})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)
