"""The workloads' models, as a user would write them."""

from math import prod

from torch import Tensor, nn

from benchmarks.workloads import TOKENS

Shape = tuple[int, ...]


def logistic(input_shape: Shape, outputs: int) -> nn.Module:
    return nn.Linear(prod(input_shape), outputs)


def mlp(input_shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(*_dense(prod(input_shape), 200, 200, outputs))


def lenet5(input_shape: Shape, outputs: int) -> nn.Module:
    first = nn.Conv2d(input_shape[0], 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)
    second = nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*first, *second, nn.Flatten(), *_dense(400, 120, 84, outputs))


def batchnorm(input_shape: Shape, outputs: int) -> nn.Module:
    stage = nn.Conv2d(input_shape[0], 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*stage, nn.Flatten(), nn.Linear(2 * prod(input_shape[1:]), outputs))


def dropout(input_shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(prod(input_shape), 128), nn.ReLU(), nn.Dropout(0.3), nn.Linear(128, outputs))


def embedding(input_shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(TOKENS, 16), nn.Flatten(), *_dense(16 * input_shape[0], 64, outputs))


def lstm(input_shape: Shape, outputs: int) -> nn.Module:
    return nn.Sequential(nn.Embedding(TOKENS, 8), nn.LSTM(8, 64, batch_first=True), _Last(), nn.Linear(64, outputs))


def transformer(input_shape: Shape, outputs: int) -> nn.Module:
    block = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True)
    return nn.Sequential(nn.Embedding(TOKENS, 32), block, nn.Flatten(), nn.Linear(32 * input_shape[0], outputs))


class _Last(nn.Module):
    def forward(self, states: tuple[Tensor, ...]) -> Tensor:
        return states[0][:, -1]


def _dense(*widths: int) -> list[nn.Module]:
    return [nn.Linear(widths[0], widths[1]), *([nn.ReLU(), *_dense(*widths[1:])] if widths[2:] else [])]
