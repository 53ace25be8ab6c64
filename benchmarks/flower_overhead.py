"""What a Flower app's message costs in the simulator: `python -m benchmarks.flower_overhead [NODES]`.

Every node echoes a model of 62,000 parameters in 10 arrays, as large as that of Flower's PyTorch quickstart.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import fedsim_des as fd

PROJECT = """
[tool.flwr.app]
components = {serverapp = "echo:server", clientapp = "echo:client"}
config = {rounds = 1}
"""
APP = """
import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp

server, client = ServerApp(), ClientApp()

@client.train()
def train(message, context):
    arrays = message.content["arrays"]
    for array in arrays.values():
        array.data = bytes(memoryview(array.data))  # Its own memory, as after training.
    return Message(RecordDict({"arrays": arrays, "metrics": MetricRecord({"num-examples": 100})}), reply_to=message)

@server.main()
def main(grid, context):
    for round in range(context.run_config["rounds"]):
        content = RecordDict({"arrays": ArrayRecord([np.full(6200, round, np.float32)] * 10)})
        grid.send_and_receive([Message(content, node, "train") for node in grid.get_node_ids()])
"""
FLEET = {"compute": {"kind": "exponential", "mean": "10ms/sample"}, "download": "20Mbit/s", "upload": "5Mbit/s"}


def seconds(folder: Path, nodes: int, rounds: int) -> float:
    method = {"algorithm": "flower", "app": folder, "config": {"rounds": rounds}}
    scenario, began = {"clients": nodes, "fleet": FLEET, "methods": {"echo": method}}, time.perf_counter()
    results = fd.run(scenario, folder / f"out-{rounds}", workers=1, report=False, progress=False)
    taken = time.perf_counter() - began
    assert len(results.jobs) == nodes * rounds, results.runs["reason"][0]
    return taken


def main(nodes: int = 1000) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "pyproject.toml").write_text(PROJECT)
        (folder / "echo.py").write_text(APP)
        seconds(folder, nodes, 1)  # It pays for the imports.
        each = seconds(folder, nodes, 5) / (5 * nodes)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{each * 1e3:.2f} ms for a message and its reply, the echo included; peak memory {peak / 1e6:,.0f} MB")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
