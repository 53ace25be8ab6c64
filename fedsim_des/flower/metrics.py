"""An app's metrics under our names, from the best source that it has for each."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from flwr.app import Message
from flwr.server.history import History
from flwr.serverapp.strategy import Result

from fedsim_des.flower import messages

REPLIES, AGGREGATED, SERVER = range(3)
"""The sources, from worst to best: the mean over replies, the strategy's aggregate, and the server's own evaluation."""
_SPLITS = {"train": "train", "test": "test", "val": "validation", "valid": "validation", "validation": "validation"}
_EVALUATION = re.compile("^((eval|evaluate|evaluation|centrali[sz]ed|central|global|federated|test)_)+(?=.)")


def our_name(kind: str, name: str) -> str:
    """`eval_acc` in a reply to `evaluate` is `test_accuracy`, and `loss` in one to `train` is `train_loss`."""
    split, (first, _, rest) = "test" if kind == "evaluate" else kind, name.partition("_")
    if rest and first in _SPLITS and kind in ("train", "evaluate"):
        split, name = _SPLITS[first], rest
    elif kind == "evaluate":
        name = _EVALUATION.sub("", name)
    return f"{split}_{'accuracy' if name == 'acc' else name}"


class Metrics:
    def __init__(self) -> None:
        self.kept: Result | History | None = None
        """Where the running strategy keeps its metrics."""
        self._read: dict[tuple, int] = {}
        self._sums: dict[str, list[float]] = defaultdict(lambda: [0.0, 0.0])
        self._sources: dict[str, int] = {}
        self._found: dict[str, float] = {}

    def follow(self, kept: Result | History) -> None:
        self._read_kept()
        self.kept, self._read = kept, {}

    def add(self, reply: Message) -> None:
        values, kind = messages.reported(reply), messages.category(reply)
        weight = values.pop(messages.EXAMPLES, 1.0)
        for name, value in values.items() if weight else ():
            sums = self._sums[our_name(kind, name)]
            sums[0], sums[1] = sums[0] + weight * value, sums[1] + weight

    def take(self) -> dict[str, float]:
        """Those of the round that is over."""
        self._read_kept()
        for name, (total, weight) in self._sums.items():
            self._offer(REPLIES, name, total / weight)
        found, self._found = self._found, {}
        self._sums.clear()
        return found

    def _offer(self, source: int, name: str, value: float) -> None:
        """A name stays with the best source that has had it, or its curve would mix two things."""
        if source != SERVER and self._sources.get(name) == SERVER:
            name = f"{name}_federated"
        if source >= self._sources.get(name, source):
            self._sources[name], self._found[name] = source, value

    def _read_kept(self) -> None:
        for key, length, latest in sorted(self._series(), key=lambda series: -series[0][0]):
            if length > self._read.get(key, 0):
                self._read[key], (source, kind, *_) = length, key
                for name, value in messages.numbers(latest).items():
                    self._offer(source, our_name(kind, name), value)

    def _series(self) -> Iterator[tuple[tuple, int, Mapping[str, Any]]]:
        """Each series over rounds: its source and its kind of message, its length, and its latest values."""
        kept = self.kept
        if isinstance(kept, Result):
            for key, records in (
                ((AGGREGATED, "train"), kept.train_metrics_clientapp),
                ((AGGREGATED, "evaluate"), kept.evaluate_metrics_clientapp),
                ((SERVER, "evaluate"), kept.evaluate_metrics_serverapp),
            ):
                yield key, len(records), next(reversed(records.values()), {})
        elif kept:
            for key, lists in (
                ((AGGREGATED, "train"), kept.metrics_distributed_fit),
                ((AGGREGATED, "evaluate"), kept.metrics_distributed | {"loss": kept.losses_distributed}),
                ((SERVER, "evaluate"), kept.metrics_centralized | {"loss": kept.losses_centralized}),
            ):
                yield from (((*key, name), len(each), {name: each[-1][1]}) for name, each in lists.items() if each)
