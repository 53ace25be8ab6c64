"""The four exchanges of one secure sum, over the world's links."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from fedsim_des.core.units import ticks
from fedsim_des.core.work import Declared, Result
from fedsim_des.federation.exchange import Exchange, Order
from fedsim_des.federation.pipeline import Traffic
from fedsim_des.federation.records import Reply, Strategy
from fedsim_des.federation.secure import KEY, SecureAggregation, holders

Contact = Callable[[list[int], Strategy, Order], list[Reply]]
"""Sends an order and waits for it, under the round's own policy."""


class SecureRound:
    """Keys, shares, training with a masked upload, and unmasking. Each exchange goes to those who answered the last."""

    def __init__(
        self,
        options: SecureAggregation,
        exchange: Exchange,
        clients: list[int],
        deadline: float | None,
        rng: np.random.Generator,
    ) -> None:
        self.options, self.exchange, self.deadline = options, exchange, deadline
        self.ring = rng.permutation(clients)
        self.degree, self.needed = options.degree(len(clients)), options.needed(len(clients))
        self.present = np.ones(len(clients), bool)
        self.answers: list[Reply] = []

    def run(self, strategy: Strategy, order: Order, train: Contact) -> list[Reply]:
        """The training jobs. Below the threshold the round stops, and none of them is usable."""
        options, setting = self.options, self.exchange.setting
        if not self._recoverable(self.present):
            return []
        self._answered(self._keys(strategy, 0, 2))
        if not self._recoverable(self.present):
            return []
        others = self._neighbours_present()
        self._answered(self._keys("arbitrary", 2 * others, 2 * others, others * options.key_agreement))
        if not self._recoverable(masked := self.present):
            return []
        others, size = self._neighbours_present(), options.masked_bytes(len(self.ring), setting)
        seconds = others * options.key_agreement + (others + 1) * size / options.client_masking
        extra = Traffic(2 * others * KEY, size - setting.payload, seconds)
        jobs = train(clients, "arbitrary", order._replace(extra=extra)) if (clients := self._reachable()) else []
        self._answered(jobs)
        # A survivor's own mask is removed, and each that it shares with a client that has dropped out.
        masks = self.present.sum() + holders(self.present, self.degree)[masked & ~self.present].sum()
        if self._recoverable(masked):
            self._answered(self._keys("arbitrary", 0, others + 1))
        if not self._recoverable(masked):
            for job in jobs:
                if job.usable:
                    job.outcome = "late"
            return jobs
        for answer in self.answers:
            answer.outcome, answer.weight, answer.result = "used", 0.0, Result()
        self.exchange.pipeline.state.server_seconds += float(masks * size / options.server_masking)
        return jobs

    def _keys(self, strategy: Strategy, down: int, up: int, seconds: float = 0.0) -> list[Reply]:
        """An exchange of so many keys and shares each way."""
        if not (clients := self._reachable()):
            return []
        order = Order(Declared(0, 0, 0, 0), None, None, None, Traffic(down * KEY, up * KEY, seconds), protocol=True)
        close = None if self.deadline is None else self.exchange.now + ticks(self.deadline)
        replies = self.exchange.send(clients, strategy, order)
        self.exchange.collect(replies, close, len(replies), cancel=True)
        self.answers += [reply for reply in replies if reply.usable]
        return replies

    def _reachable(self) -> list[int]:
        clients = np.sort(self.ring[self.present])
        return clients[self.exchange.roster.is_available(clients)].tolist()

    def _answered(self, replies: list[Reply]) -> None:
        self.present = np.isin(self.ring, [reply.client for reply in replies if reply.usable])

    def _neighbours_present(self) -> int:
        return min(self.degree, int(self.present.sum()) - 1)

    def _recoverable(self, owners: NDArray[np.bool_]) -> bool:
        """Whether enough are present to put together the secrets of each of these clients."""
        return bool(owners.any() and holders(self.present, self.degree)[owners].min() >= self.needed)
