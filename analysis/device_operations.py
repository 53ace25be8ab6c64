"""Count the operations of the models behind the device catalogue, into device_operations.csv.

It needs `timm` and `fastervit`. The models stay on the meta device, so no arithmetic is done.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from unittest.mock import patch

import fastervit
import pandas as pd
import timm
import torch
from torch import nn

from fedsim_des.problems.operations import count_module

DATA = Path(__file__).parents[2] / "shared" / "data" / "devices"
IMAGE = (3, 224, 224)


class Branches(nn.ModuleList):
    def forward(self, x):
        return torch.cat([branch(x) for branch in self], 1)


class Shuffle(Branches):
    """A unit of ShuffleNetV2. With one branch, half of the channels go round it."""

    def forward(self, x):
        if len(self) == 1:
            kept, changed = x.chunk(2, 1)
            x = torch.cat([kept, self[0](changed)], 1)
        else:
            x = super().forward(x)
        return x.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)


def conv(inputs, outputs, side=1, stride=1, groups=1):
    return nn.Conv2d(inputs, outputs, side, stride, side // 2, groups=groups)


def head(inputs, classes):
    return nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, classes)


def shufflenet():
    """ShuffleNetV2 for 32x32 images: its stem neither strides nor pools."""

    def mix(inputs, outputs):
        return nn.Sequential(conv(inputs, outputs), nn.BatchNorm2d(outputs), nn.ReLU())

    def separable(inputs, outputs, stride):
        return nn.Sequential(conv(inputs, inputs, 3, stride, inputs), nn.BatchNorm2d(inputs), mix(inputs, outputs))

    layers = [conv(3, 24, 3), nn.BatchNorm2d(24)]
    for inputs, half, repeats in ((24, 58, 3), (116, 116, 7), (232, 232, 3)):
        long = nn.Sequential(mix(inputs, inputs), separable(inputs, half, 2))
        layers.append(Shuffle([separable(inputs, half, 2), long]))
        layers += [Shuffle([nn.Sequential(mix(half, half), separable(half, half, 1))]) for _ in range(repeats)]
    return nn.Sequential(*layers, mix(464, 1024), *head(1024, 100))


def lenet():
    """As the phone's benchmark builds it, which leaves its second convolution untrained."""
    second = nn.Conv2d(20, 50, 5).requires_grad_(False)
    dense = nn.Flatten(), nn.Linear(800, 400), nn.ReLU(), nn.Dropout(), nn.Linear(400, 10)
    return nn.Sequential(nn.Conv2d(1, 20, 5), nn.MaxPool2d(2), second, nn.MaxPool2d(2), *dense)


def googlenet():
    """As the phone's benchmark builds it: with no activations, and a stride in its second convolution."""
    pool = partial(nn.MaxPool2d, 3, padding=1)
    stages = [
        [(64, 96, 128, 16, 32, 32), (128, 128, 192, 32, 96, 64)],
        [
            (192, 96, 208, 16, 48, 64),
            (160, 112, 224, 24, 64, 64),
            (128, 128, 256, 24, 64, 64),
            (112, 144, 288, 32, 64, 64),
            (256, 160, 320, 32, 128, 128),
        ],
        [(256, 160, 320, 32, 128, 128), (384, 192, 384, 48, 128, 128)],
    ]
    layers, width = [conv(3, 64, 7, 2), pool(2), conv(64, 192, 3, 2)], 192
    for stage in stages:
        layers.append(pool(2))
        for one, to_three, three, to_five, five, pooled in stage:
            threes = nn.Sequential(conv(width, to_three), conv(to_three, three, 3))
            fives = nn.Sequential(conv(width, to_five), conv(to_five, five, 5))
            layers.append(Branches([conv(width, one), threes, fives, nn.Sequential(pool(1), conv(width, pooled))]))
            width = one + three + five + pooled
    return nn.Sequential(*layers, *head(width, 10))


def bert(depth, width):
    layers = [nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True) for _ in range(depth)]
    return nn.Sequential(nn.Embedding(30522, width), *layers, nn.Linear(width, 1), nn.Flatten())


def published(name):
    """The model that the Raspberry Pi benchmark gives this name."""
    if name.startswith("faster_vit"):
        # It reads its rates of dropout out of a tensor.
        with patch("torch.linspace", partial(torch.linspace, device="cpu")):
            return fastervit.create_model(f"{name}_224")
    endings = {"vit": "_patch16_224", "deit": "_patch16_224", "swin": "_patch4_window7_224", "mlpmixer": "_224"}
    return timm.create_model(name.removeprefix("mlp") + endings.get(name.partition("_")[0], ""))


def models() -> Iterator[tuple[str, nn.Module, torch.Tensor]]:
    for name in [*pd.read_csv(DATA / "raspberry-pi-4.csv")["model"], "resnet34"]:
        yield name, published(name), torch.zeros(1, *IMAGE)
    yield "resnet18_32px", timm.create_model("resnet18", num_classes=10), torch.zeros(1, 3, 32, 32)
    yield "shufflenetv2", shufflenet(), torch.zeros(1, 3, 32, 32)
    yield "lenet", lenet(), torch.zeros(1, 1, 28, 28)
    yield "googlenet", googlenet(), torch.zeros(1, *IMAGE)
    yield "bert_base", bert(12, 768), torch.zeros(1, 384, dtype=torch.int64)
    yield "bert_large", bert(24, 1024), torch.zeros(1, 384, dtype=torch.int64)


def main() -> None:
    def loss(module, batch):
        return nn.functional.cross_entropy(module(batch[0]), batch[1])

    rows = {}
    with torch.device("meta"):
        for name, module, sample in models():
            counts = count_module(module, loss, (sample, torch.zeros(1, dtype=torch.int64))).training
            halves = {"step": counts.per_step, "sample": counts.per_sample}
            rows[name] = {f"{kind}_per_{per}": n for per, half in halves.items() for kind, n in half._asdict().items()}
    table = pd.DataFrame.from_dict(rows, orient="index").round().astype("int64").rename_axis("model")
    table.to_csv(Path(__file__).with_suffix(".csv"))


if __name__ == "__main__":
    main()
