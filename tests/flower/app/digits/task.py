"""The model, the data, and the loops that train and test."""

from functools import cache

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def make_model():
    return nn.Sequential(nn.Linear(64, 32), nn.ReLU(), nn.Linear(32, 10))


@cache
def all_rows():
    x, y = load_digits(return_X_y=True)
    return torch.tensor(x / 16, dtype=torch.float32), torch.tensor(y)


def load_data(partition, partitions, batch_size):
    x, y = (each[partition::partitions] for each in all_rows())
    cut = len(y) * 4 // 5
    training = DataLoader(TensorDataset(x[:cut], y[:cut]), batch_size, shuffle=True)
    return training, DataLoader(TensorDataset(x[cut:], y[cut:]), batch_size)


def train(model, loader, epochs, lr, mu=0.0):
    optimizer = torch.optim.SGD(model.parameters(), lr, momentum=0.9)
    start, losses = [each.detach().clone() for each in model.parameters()], []
    for _ in range(epochs):
        for x, y in loader:
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y)
            drift = sum((now - then).square().sum() for now, then in zip(model.parameters(), start, strict=True))
            (loss + mu / 2 * drift).backward()
            optimizer.step()
            losses.append(loss.item())
    return sum(losses) / len(losses)


@torch.no_grad()
def score(model, loader):
    x, y = loader.dataset.tensors
    return nn.functional.cross_entropy(model(x), y).item(), (model(x).argmax(1) == y).float().mean().item()
