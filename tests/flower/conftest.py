import shutil
from itertools import count
from pathlib import Path
from textwrap import dedent

import pytest

import fedsim_des.flower  # noqa: F401  It turns Flower's telemetry off, before any test imports Flower.

DIGITS = Path(__file__).with_name("app")
HEAD = """
import time
import numpy as np
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

server, client = ServerApp(), ClientApp()

def model(value=0.0):
    return ArrayRecord([np.full(1, float(value))])

def job(node, value=0.0, **options):
    return Message(RecordDict({"arrays": model(value)}), node, "train", **options)

def answer(message, arrays=None, **metrics):
    metrics = MetricRecord({"num-examples": 10} | metrics)
    return Message(RecordDict({"arrays": arrays or message.content["arrays"], "metrics": metrics}), reply_to=message)
"""
COUNTING = """
@client.train()
def train(message, context):
    state = context.state.setdefault("jobs", ConfigRecord({"done": 0}))
    state["done"] += 1
    return answer(message, done=state["done"], partition=context.node_config["partition-id"])
"""


@pytest.fixture
def digits(tmp_path):
    """The folder of the PyTorch app, in either API."""

    def folder(legacy=False):
        if not legacy:
            return DIGITS
        project = shutil.copytree(DIGITS, tmp_path / "legacy", dirs_exist_ok=True) / "pyproject.toml"
        text = project.read_text().replace("server_app:app", "legacy:server")
        project.write_text(text.replace("client_app:app", "legacy:client"))
        return project.parent

    return folder


@pytest.fixture
def toy(tmp_path):
    """Writes an app from its server's code and its client's, and gives it as a method."""
    folders = (tmp_path / f"toy-{number}" for number in count())

    def write(server, client=COUNTING, config=""):
        (folder := next(folders)).mkdir()
        (folder / "toy.py").write_text("\n".join([HEAD, dedent(client), dedent(server)]))
        components = '[tool.flwr.app.components]\nserverapp = "toy:server"\nclientapp = "toy:client"\n'
        (folder / "pyproject.toml").write_text(f"{components}[tool.flwr.app.config]\n{config}")
        return {"algorithm": "flower", "app": folder}

    return write
