"""pfl's `FederatedAveraging` on its simulated back end, with its evaluation and its printing switched off."""

import os
import time
from importlib.metadata import version

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset, get_user_sampler
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Weighted
from pfl.model.pytorch import PyTorchModel
from torch.nn.functional import cross_entropy

from benchmarks.trainers.plain import draw, mean_loss, prepared
from benchmarks.workloads import BATCH, CLIENTS, LR, STEPS, WORKLOADS

os.environ["PFL_PYTORCH_DEVICE"] = "cpu"  # Otherwise it looks for a GPU at every step.


def train(name: str, rounds: int, score: bool = False) -> dict:
    module, x, y = prepared(name)
    module.loss = lambda inputs, labels: cross_entropy(module(inputs), labels)
    module.metrics = lambda inputs, labels: {"rows": Weighted(len(labels), 1)}
    cohort = WORKLOADS[name].cohort
    sampler = get_user_sampler("minimize_reuse", list(range(CLIENTS)))
    # pfl walks through a client's rows once and in order, so a job is handed the rows of its minibatches.
    data = FederatedDataset(lambda client: Dataset(draw(x[client], y[client])), sampler)
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1))
    began = time.perf_counter()
    FederatedAveraging().run(
        NNAlgorithmParams(rounds, evaluation_frequency=10**9, train_cohort_size=cohort, val_cohort_size=None),
        SimulatedBackend(data, None),
        model,
        NNTrainHyperParams(
            local_num_epochs=None, local_learning_rate=LR, local_batch_size=BATCH, local_num_steps=STEPS
        ),
        NNEvalHyperParams(local_batch_size=None),
        send_metrics_to_platform=False,
    )
    seconds = time.perf_counter() - began
    found: dict = {"seconds": seconds, "units": rounds * cohort * STEPS}
    found["version"] = f"pfl {version('pfl')} on torch {torch.__version__}"
    return found | ({"loss": mean_loss(module, x, y)} if score else {})
