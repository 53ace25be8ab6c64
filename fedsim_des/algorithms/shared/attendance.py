"""Each client's chance of replying in time, estimated from its own jobs and from those of clients like it."""

import math
from collections import Counter
from dataclasses import dataclass, field

import numpy as np

from fedsim_des.samplers.draws import Floats

EVIDENCE = 7.0
"""The log of the likelihood ratio, about 1,000 to 1, from which rates count as different."""
GROWTH = 1.25
"""The pools are fitted again when the jobs have grown by this factor."""
RATES = np.sin(np.linspace(0, np.pi / 2, 130)[1:-1]) ** 2
"""The rates that a client may have, closer together where fewer jobs tell them apart."""
_LOG_ARRIVES, _LOG_MISSES = np.log(RATES), np.log1p(-RATES)
_EM_STEPS = 60


@dataclass
class Pool:
    """Clients that start from one rate."""

    rate: float = 1.0
    spread: Floats | None = None
    """The share of its clients at each of `RATES`; None while nothing shows that they differ."""

    @classmethod
    def fit(cls, asked: Floats, missed: Floats, clients: Floats) -> "Pool":
        """From the number of `clients` with each record. The spread is the mixture of greatest likelihood."""
        jobs, misses = (clients * asked).sum(), (clients * missed).sum()
        pool = cls((jobs - misses + 1) / (jobs + 1))
        alike = _best_fit(jobs, misses)
        if asked.max() < 2 or (clients * _best_fit(asked, missed)).sum() - alike < EVIDENCE:
            return pool
        likelihood, scale = _likelihood(asked, missed)
        spread = np.full(len(RATES), 1 / len(RATES))
        for _ in range(_EM_STEPS):
            fits = np.einsum("ij,j", likelihood, spread)
            spread = spread * np.einsum("i,ij", clients / fits, likelihood) / clients.sum()
        if (clients * (np.log(fits) + scale)).sum() - alike >= EVIDENCE:
            pool.spread = spread + 1e-9  # No rate is ruled out for good.
        return pool

    def chances(self, asked: Floats, missed: Floats) -> Floats:
        """The mean rate of the clients that have such records, with a floor that falls as a record grows."""
        assert self.spread is not None
        posterior = _likelihood(asked, missed)[0] * self.spread
        return np.maximum((posterior * RATES).sum(axis=1) / posterior.sum(axis=1), self.rate / (2 * asked + 2))


@dataclass
class Attendance:
    """The fleet is one pool. A group leaves it, and a client leaves its pool's rate, only on evidence."""

    firsts: list[int]
    """The first client of each group."""
    asked: Counter[int] = field(default_factory=Counter)
    missed: Counter[int] = field(default_factory=Counter)
    jobs: int = 0
    fitted_at: int = 0
    pools: list[Pool] = field(default_factory=list)
    """Each group's pool; empty while all clients seem alike."""
    rate: float = 1.0
    """The whole fleet's rate at the last fit."""

    def note(self, asked: list[int], arrived: list[int]) -> None:
        self.asked.update(asked)
        self.jobs += len(asked)
        if len(arrived) < len(asked):
            self.missed.update(sorted(set(asked).difference(arrived)))
        if self.missed and self.jobs >= GROWTH * self.fitted_at:
            self._fit()

    def corrections(self, clients: list[int]) -> list[float]:
        """The fleet's rate over each client's chance."""
        if not self.pools:
            return [1.0] * len(clients)
        chances, groups = np.empty(len(clients)), self._groups(clients)
        records = self._records(clients)
        for group in set(groups.tolist()):
            pool, own = self.pools[group], groups == group
            chances[own] = pool.rate if pool.spread is None else pool.chances(*records[:, own])
        return (self.rate / chances).tolist()

    def _groups(self, clients: list[int]) -> np.ndarray:
        return np.searchsorted(self.firsts, clients, "right") - 1

    def _records(self, clients: list[int]) -> Floats:
        return np.array([[counts.get(client, 0) for client in clients] for counts in (self.asked, self.missed)], float)

    def _fit(self) -> None:
        seen, count = list(self.asked), len(self.firsts)
        alike = Counter(zip(self._groups(seen).tolist(), *self._records(seen).tolist(), strict=True))
        groups, asked, missed = np.array(list(alike)).T
        groups, clients = groups.astype(int), np.array(list(alike.values()), float)
        jobs, misses = (np.bincount(groups, clients * each, count) for each in (asked, missed))
        apart = _apart(jobs, misses)

        def pool(members: np.ndarray) -> Pool:
            return Pool.fit(asked[members], missed[members], clients[members])

        common = pool(~apart[groups])
        self.fitted_at, self.rate = self.jobs, (self.jobs - misses.sum() + 1) / (self.jobs + 1)
        pools = [pool(groups == group) if apart[group] else common for group in range(count)]
        self.pools = pools if apart.any() or common.spread is not None else []


def _apart(jobs: np.ndarray, misses: np.ndarray) -> np.ndarray:
    """Which groups have a rate of their own. The one that differs most from the rest leaves first."""
    apart = np.zeros(len(jobs), bool)
    while len(left := np.flatnonzero(~apart & (jobs > 0))) > 1:
        own = np.array([jobs[left], misses[left]])
        whole = own.sum(axis=1, keepdims=True)
        gain = _best_fit(*own) + _best_fit(*(whole - own)) - _best_fit(*whole)
        if gain.max() < EVIDENCE + math.log(len(left) - 1):
            break
        apart[left[gain.argmax()]] = True
    return apart


def _best_fit(jobs: Floats, misses: Floats) -> Floats:
    """The log-likelihood of each record at its own rate."""
    lost, arrived = (count * np.log(np.maximum(count, 1) / jobs) for count in (misses, jobs - misses))
    return lost + arrived


def _likelihood(asked: Floats, missed: Floats) -> tuple[Floats, Floats]:
    """Each record's likelihood at each of `RATES` as a share of its largest, and the log of that."""
    logs = np.outer(asked - missed, _LOG_ARRIVES) + np.outer(missed, _LOG_MISSES)
    scale = logs.max(axis=1)
    return np.exp(logs - scale[:, None]), scale
