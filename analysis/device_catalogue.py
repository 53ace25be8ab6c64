"""Fit the device catalogue to published measurements, write it, and print the table of docs/devices.md.

The operations of each model come from device_operations.csv.
"""

import json
import re
from pathlib import Path

import numpy as np
import pandas as pd

from fedsim_des.calibration.rates import device_keys, fit_costs
from fedsim_des.world.catalogue import CATALOGUE

DATA = Path(__file__).parents[2] / "shared" / "data" / "devices"
OPERATIONS = pd.read_csv(Path(__file__).with_name("device_operations.csv"), index_col="model")
NUMBER = r"[\d.]+"
Steps = list[tuple[str, int, float]]
"""A model, a batch size, and the seconds that a step took."""

# Seconds for 20 steps of 16 samples, from the README of jafermarq/federated-embedded-vision@17ecd8b.
PI_5 = {
    "resnet18": 116.85,
    "resnet34": 219.80,
    "resnet50": 322.26,
    "mobilenetv2_050": 73.65,
    "mobilenetv2_100": 144.35,
    "mobilenetv3_small_075": 39.69,
    "mobilenetv3_small_100": 47.39,
    "mobilenetv3_large_075": 95.65,
    "mobilenetv3_large_100": 114.61,
    "vit_tiny": 59.78,
    "vit_small": 165.04,
    "vit_base": 470.39,
    "efficientvit_b0": 64.88,
    "efficientvit_b1": 198.98,
    "efficientvit_b2": 456.30,
    "efficientvit_b3": 930.20,
}
# Milliseconds a step at 1, 2, 4, 8 and 16 samples, on a Xiaomi Mi 9 with MNN. From the time tables in
# tools/train/benchmark/XIAOMI of UbiquitousLearning/Benchmark-On-Device-Training@1b3cfeb.
PHONE = {
    "lenet": (9.66, 12.35, 13.75, 16.26, 19.15),
    "googlenet": (276.6, 357.8, 499.3, 836.6, 1529.4),
    "mobilenetv2_100": (403.2, 671.4, 1139.3, 2248.8, 4525.2),
}
# Batch sizes and samples a second in float32, from pytorch/pytorch-train-{bs,throughput}-fp32.csv of
# lambdal/deeplearning-benchmark@0a081a7 and @0551cb7. The A100 and H100 are the 80 GB SXM cards.
LAMBDA = {
    "v100": {"bert_base": (24, 42), "bert_large": (8, 12)},
    "rtx-4090": {"resnet50": (224, 721), "bert_base": (48, 137), "bert_large": (16, 44)},
    "a100": {"resnet50": (640, 1066), "bert_base": (172, 239), "bert_large": (64, 75)},
    "h100": {"resnet50": (640, 1893), "bert_base": (172, 433), "bert_large": (64, 147)},
}
EPOCH = {"resnet50": 1_281_167, "shufflenetv2": 50_000}
"""The training images of ImageNet and CIFAR-100."""


def counts(steps: Steps) -> np.ndarray:
    table, batches = OPERATIONS.loc[[model for model, *_ in steps]], np.array([[batch] for _, batch, _ in steps])
    return table.filter(like="_per_step").to_numpy() + batches * table.filter(like="_per_sample").to_numpy()


def family(model: str) -> str:
    """DeiT is ViT, trained another way."""
    return re.match(r"[a-z]+?(?=v\d|\d|_|$)", model)[0].replace("deit", "vit")


def fit(steps: Steps, like: np.ndarray | None = None, call: float | None = None) -> np.ndarray:
    """Costs that lean on those `like` them, if any. Steps that are too long to show the cost of a `call` need it."""
    table, seconds = counts(steps), np.array([seconds for *_, seconds in steps])
    prior, doubt = (np.full(5, 1e-10), 10) if like is None else (like, 1)
    if call is None:
        return fit_costs(table, seconds, prior, doubt)
    return np.r_[fit_costs(table[:, :-1], seconds - call * table[:, -1], prior[:-1], doubt), call]


def errors(steps: Steps, costs: np.ndarray) -> np.ndarray:
    return np.abs(counts(steps) @ costs / [seconds for *_, seconds in steps] - 1)


def held_out(steps: Steps, **leaning) -> np.ndarray:
    """The steps' relative errors, each under a fit to the other families of models."""
    found = []
    for name in {family(model) for model, *_ in steps}:
        own = [step for step in steps if family(step[0]) == name]
        found += list(errors(own, fit([step for step in steps if step not in own], **leaning)))
    return np.array(found)


def pi_4() -> Steps:
    table = pd.read_csv(DATA / "raspberry-pi-4.csv")
    return [(row.model, row.batch, row.batch / row.samples_per_s) for row in table.itertuples()]


def zeus(gpu: str) -> tuple[Steps, dict[str, float]]:
    """Steps of up to 512 samples at the full power limit, and the watts of ResNet-50 at 64."""
    table = pd.read_csv(DATA / f"zeus_power_{gpu}.csv")
    table = table[table["network"].isin(EPOCH) & (table["power_limit"] == table["power_limit"].max())]
    table = table.query("optimizer == 'adadelta' and batch_size <= 512")
    steps = [(r.network, r.batch_size, r.time_per_epoch * r.batch_size / EPOCH[r.network]) for r in table.itertuples()]
    return steps, {"compute": round(table.query("network == 'resnet50' and batch_size == 64")["average_power"].item())}


def lambda_steps(gpu: str) -> Steps:
    return [(model, batch, batch / speed) for model, (batch, speed) in LAMBDA[gpu].items()]


def entries() -> dict[str, dict]:
    found, costs = {}, {}

    def add(name: str, steps: Steps, power: dict, source: str, limits: str, **leaning) -> None:
        costs[name] = fit(steps, **leaning)
        error, families = "not known", len({family(model) for model, *_ in steps})
        if families > 1:
            each = held_out(steps, **leaning)
            error = f"{np.median(each):.0%} at the median and {each.max():.0%} at worst, over {families} model families"
        rates = device_keys(costs[name])
        found[name] = {"rates": rates, "power": power, "source": source, "error": f"{error}; {limits}"}

    # The phone's search for the cost of a call starts from 0.1 ms.
    phone = [(model, 2**n, ms / 1000) for model, times in PHONE.items() for n, ms in enumerate(times)]
    source = "UbiquitousLearning/Benchmark-On-Device-Training"
    limits = "measured with MNN, not PyTorch; leans on raspberry-pi-4"
    add("snapdragon-855", phone, {}, source, limits, like=fit(pi_4(), call=1e-4))

    source, limits = "jafermarq/federated-embedded-vision", "only image models at 224 px were measured"
    power, call = {"compute": 6.3, "download": 4.5, "upload": 4.5}, costs["snapdragon-855"][-1]
    both = f"{source}; power from eekaireb/ns3-fl-network"
    add("raspberry-pi-4", pi_4(), power, both, f"{limits}; the time of a call is the phone's", call=call)
    pi_5 = [(model, 16, seconds / 20) for model, seconds in PI_5.items()]
    add("raspberry-pi-5", pi_5, {}, source, f"{limits}; leans on raspberry-pi-4", like=costs["raspberry-pi-4"])

    steps, power = zeus("v100")
    both = "ml-energy/zeus; lambdal/deeplearning-benchmark"
    add("v100", steps + lambda_steps("v100"), power, both, "leans on raspberry-pi-4", like=costs["raspberry-pi-4"])
    like = costs["v100"]
    for gpu in ("p100", "a40"):
        add(gpu, *zeus(gpu), "ml-energy/zeus", "no transformer was fitted; leans on v100", like=like)
    for gpu in ("rtx-4090", "a100", "h100"):
        limits = "only large batches were measured; leans on v100, and has its time for a call"
        add(gpu, lambda_steps(gpu), {}, "lambdal/deeplearning-benchmark", limits, like=like, call=like[-1])

    # Epochs that include loading the data, so the device is at least this fast, and draws at least this much.
    jetson, source = [("resnet18_32px", 64, 64 / 530)], "tuananhngh/FL-G5K-EnergyConsumption"
    limits = "the rates of v100, scaled to one measurement that is a lower bound on speed and on power"
    add("jetson-agx-xavier", jetson, {"compute": 20}, source, limits, like=like)
    return dict(sorted(found.items()))


def table(found: dict[str, dict]) -> str:
    rows = [["device", "matmul", "convolution", "depthwise", "elementwise", "call, µs", "watts", "error", "source"]]
    rows.append(["---"] * len(rows[0]))
    for name, entry in found.items():
        rates = [f"{float(f'{float(re.match(NUMBER, rate)[0]):.2g}'):,g}" for rate in entry["rates"].values()]
        rows.append([f"`{name}`", *rates, str(entry["power"].get("compute", "")), entry["error"], entry["source"]])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    fitted = entries()
    CATALOGUE.write_text(json.dumps(fitted, indent=2) + "\n", "utf-8")
    print(table(fitted))
