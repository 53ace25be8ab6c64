"""Find the rates, latencies and shared links under which the simulated transport repeats a log's transfers."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from fedsim_des.calibration.fitting import filled, minimum, varies
from fedsim_des.calibration.replay import Replay

LINKS = ("download", "upload")
SIZES = ("bytes_down", "bytes_up")
SHARED = ("egress", "ingress")
FASTEST = 1e-10
"""The least seconds for a byte."""
_MISFIT = 0.01
"""A relative error that even the right network would leave. Nothing is added to the model to explain less."""
_ROUGH = 3
"""The replays that a search spends on the rates at each of its points."""
_TICK = 1e-3
"""Added to times before they are compared, as a log's clock is no finer."""


@dataclass(frozen=True)
class NetworkFit:
    pace: np.ndarray
    """For each direction and client, the seconds for a byte; or for a transfer, where the log has no sizes."""
    latency: np.ndarray
    transport: Any
    shared: dict[str, float] = field(default_factory=dict)
    """The bytes a second of the server's links."""


class Transfers:
    """A log's transfers. If it has only the sum of a job's two, they are taken to have the same rate."""

    def __init__(self, jobs: pd.DataFrame, clients: int, sized: tuple[bool, ...]) -> None:
        self.sized, self._clients = sized, clients
        self.client, self.sizes = jobs["client"].to_numpy(), jobs[list(SIZES)].to_numpy().T
        self.seen = jobs[["download_s", "upload_s"]].to_numpy().T
        both = (jobs["total_s"] - jobs["compute_s"]).where(jobs["outcome"] == "used").clip(lower=0).to_numpy()
        self.summed = bool(np.isnan(self.seen).all() and np.nansum(both))
        if self.summed:
            self.seen = np.array([both, both])
        self.known = ~np.isnan(self.seen)
        self.measured = self.known.any(axis=1)
        self.sizes_vary = any(varies(row[kept]) for row, kept in zip(self.sizes, self.known, strict=True) if kept.any())
        # A connection's first transfer tells of the latency, and the later ones of the rate.
        later = self.known & jobs.duplicated(["run", "client"]).to_numpy()
        self.typical = np.where((self.by_client(later * self.sizes) > 0)[:, self.client], later, self.known)
        self._sent = jobs["start_s"].to_numpy() + [[0], [1]] * (jobs["total_s"] - jobs["upload_s"]).fillna(0).to_numpy()
        paces = self.seen / np.where(self.sizes > 0, self.as_logged(self.sizes), np.nan)
        self.quickest = pd.DataFrame(paces.T).groupby(self.client).min().reindex(range(clients)).to_numpy().T
        self._run = jobs["run"].to_numpy()
        # The log's own compute times keep the uploads, and the idle spells, where they were.
        rest = jobs["total_s"] - jobs[["download_s", "upload_s"]].sum(axis=1)
        self._replay = Replay(jobs.assign(steps=(jobs["compute_s"].fillna(rest).clip(lower=0) * 1e6).round()), clients)

    def by_client(self, values: np.ndarray) -> np.ndarray:
        """Sums over each client's jobs, in each direction."""
        return np.array([np.bincount(self.client, np.nan_to_num(row), self._clients) for row in values])

    def times(self, network: NetworkFit) -> np.ndarray:
        """The seconds of each job's download and upload."""
        group = {"compute": "1us/step", "latency": network.latency, "transport": network.transport}
        for link, paces, sized in zip(LINKS, network.pace, self.sized, strict=True):
            group[link] = [f"{1 / pace}B/s" for pace in paces] if sized and paces.any() else paces
        return self._replay([group], {key: f"{rate}B/s" for key, rate in network.shared.items()})[::2]

    def as_logged(self, values: np.ndarray) -> np.ndarray:
        return np.tile(values.sum(axis=0), (2, 1)) if self.summed else values

    def misses(self, network: NetworkFit) -> np.ndarray:
        """The logarithm of logged over simulated time; NaN where there is none."""
        return self._misses(self.as_logged(self.times(network)))

    def _misses(self, times: np.ndarray) -> np.ndarray:
        return np.log((self.seen + _TICK) / (times + _TICK))

    def errors(self, network: NetworkFit) -> np.ndarray:
        return self.by_client(self.misses(network) ** 2)

    def solve(self, network: NetworkFit, replays: int = 8) -> tuple[NetworkFit, np.ndarray]:
        """With the rates that give each client its mean logged times; and the squared errors, like `pace`."""
        wanted, size = (self.by_client(self.typical * values) for values in (self.seen, self.as_logged(self.sizes)))
        has, size = size > 0, np.maximum(size, 1e-9)
        plain = wanted / size
        pace = np.maximum((wanted - self.by_client(self.typical) * network.latency) / size, plain / 8)
        # On a shared link, one client's loss is another's gain, so a start that is too slow would stay so.
        pace = np.where([[key in network.shared] for key in SHARED], np.fmin(pace, self.quickest), pace)
        slope, before = size, None
        for _ in range(replays):
            pace = (
                np.maximum(filled(np.where(has, np.maximum(pace, plain / 50), np.nan)), FASTEST)
                * self.measured[:, None]
            )
            network = replace(network, pace=pace)
            times = self.as_logged(self.times(network))
            short = (wanted - self.by_client(self.typical * times)) * has
            if before is not None:
                moved = np.abs(pace - before[0]) > 1e-6 * pace
                change = (before[1] - short) / np.where(moved, pace - before[0], 1)
                slope = np.where(moved, np.clip(change, 0.1 * size, 2 * size), slope)
            # A rate that takes up only 2% of the time is raised no further: the log says nothing of it.
            if ((np.abs(short) <= 1e-3 * wanted) | ((short < 0) & (pace <= plain / 50))).all():
                break
            before, pace = (pace, short), np.maximum(pace + short / slope, pace / 4)
        # What one more step would mend is no fault of this network.
        times += self.as_logged(self.sizes) * np.maximum(short / size, -network.pace / 2)[:, self.client]
        return network, self.by_client(self._misses(np.maximum(times, 0)) ** 2)

    def most_latency(self, network: NetworkFit) -> np.ndarray:
        """For each client, the latency that would take up its transfers' times at any rate."""
        wanted, latency = self.by_client(self.typical * self.seen), np.full(self._clients, 0.01)
        for _ in range(2):
            endless = NetworkFit(np.full_like(network.pace, FASTEST), latency, network.transport)
            taken = self.by_client(self.typical * self.as_logged(self.times(endless)))
            ratios = np.where(taken > 0, wanted / np.maximum(taken, 1e-12), np.inf).min(axis=0)
            latency = np.maximum(filled(latency * np.where(np.isinf(ratios), np.nan, ratios)), 1e-6)
        return latency

    def peak(self, direction: int) -> float:
        """The bytes a second that the server's link has carried at least, at some time. 0 if no transfers overlap."""
        peak, overlap = 0.0, False
        for run in np.unique(self._run):
            own = self.known[direction] & (self._run == run)
            starts, sizes = self._sent[direction, own], self.sizes[direction, own]
            order = np.argsort(starts + self.seen[direction, own])
            starts, ends, sizes = starts[order], (starts + self.seen[direction, own])[order], sizes[order]
            overlap |= bool((starts[1:] < ends[:-1] - _TICK).any())
            for start in (moments := np.unique(starts))[:: 1 + len(moments) // 500]:
                inside = starts >= start
                peak = max(peak, (np.cumsum(sizes[inside]) / (ends[inside] - start + _TICK)).max())
        return peak * overlap


def fit_network(
    transfers: Transfers, latency: np.ndarray, transports: list[Any], shared: dict[str, float]
) -> tuple[NetworkFit, bool]:
    """The simplest network that explains the transfers, and whether they show its latency.

    What is known beforehand stays: `shared`, and `latency` where it is not NaN. The first of `transports` is the
    likeliest.
    """
    network = NetworkFit(np.zeros((2, len(latency))), filled(latency), transports[0], shared)
    if not (transfers.measured & transfers.sized).any():
        return transfers.solve(network)[0], False
    open_links = [
        direction
        for direction, key in enumerate(SHARED)
        if key not in shared and transfers.sized[direction] and transfers.measured[direction] and not transfers.summed
    ]
    # Each can pass for the other, so a shared link must also explain more than latency does without it.
    crowded = _with_shared(transfers, network, open_links)
    network, shown = _with_latency(transfers, network, latency, transports)
    if crowded.shared != shared:
        crowded, also_shown = _with_latency(transfers, crowded, latency, transports)
        if _better(transfers.errors(crowded).sum(), transfers.errors(network).sum(), transfers.known.sum(), 1):
            network, shown = crowded, also_shown
    if shown or network.transport != transports[0]:
        before, network = network, _with_shared(transfers, replace(network, shared=shared), open_links)
        if network.shared.keys() != before.shared.keys():
            network, shown = _with_latency(transfers, network, latency, [network.transport])
    return network, shown


def _better(error: float, simpler: float, count: int, added: int) -> bool:
    """Whether `added` unknowns lower the squared error of `count` transfers by much, and by more than chance."""
    ratio = (error + count * _MISFIT**2) / (simpler + count * _MISFIT**2)
    return ratio < 0.8 and -count * np.log(ratio) > (added + 1) * np.log(count + 2)


def _with_latency(
    transfers: Transfers, network: NetworkFit, given: np.ndarray, transports: list[Any]
) -> tuple[NetworkFit, bool]:
    count, unknown = int(transfers.known.sum()) // (1 + transfers.summed), np.isnan(given)
    best, least = transfers.solve(replace(network, latency=filled(given), transport=transports[0]))
    shown = False
    for transport in transports:
        if not _better(0, least.sum(), count, 0):
            break
        trial = replace(network, latency=filled(given), transport=transport)
        found = _search_latency(transfers, trial, given) if unknown.any() else [(trial.latency, 0)]
        for latency, added in found:
            trial, errors = transfers.solve(replace(trial, latency=latency))
            if _better(errors.sum(), least.sum(), count, added * (not shown or trial.transport == best.transport)):
                best, least, shown = trial, errors, bool(unknown.any())
    return best, shown


def _search_latency(transfers: Transfers, network: NetworkFit, given: np.ndarray) -> list[tuple[np.ndarray, int]]:
    """The best latency for all clients and the best for each, with the number of unknowns that they add."""
    unknown, most = np.isnan(given), transfers.most_latency(network)

    def errors(latency: np.ndarray) -> np.ndarray:
        return transfers.solve(replace(network, latency=np.where(unknown, latency, given)), _ROUGH)[1].sum(axis=0)

    own, least, worst = minimum(errors, np.zeros(len(given)), 1.05 * most)
    # A client whose transfers are all alike fits any latency as well as another.
    noise = least.sum() / transfers.known.sum() + _MISFIT**2
    told = unknown & (worst - least > 6 * noise)
    if not told.any():
        return []
    common = np.median(own[told])
    own = np.where(told, own, np.minimum(common, 0.9 * most))
    return [(np.where(unknown, common, given), 1), (np.where(unknown, own, given), int(told.sum()))]


def _with_shared(transfers: Transfers, network: NetworkFit, directions: list[int]) -> NetworkFit:
    """A shared link shows as transfers that take longer when more of them overlap."""
    network, least = transfers.solve(network)
    counts = transfers.known.sum(axis=1)
    peaks = {d: peak for d in directions if _better(0, least[d].sum(), counts[d], 1) and (peak := transfers.peak(d))}

    def solved(logarithms: dict[int, float], *replays: int) -> tuple[NetworkFit, np.ndarray]:
        shared = {SHARED[d]: peaks[d] * float(np.exp(logarithm**2)) for d, logarithm in logarithms.items()}
        return transfers.solve(replace(network, shared=network.shared | shared), *replays)

    def errors(places: np.ndarray) -> np.ndarray:
        return solved(dict(zip(peaks, places, strict=True)), _ROUGH)[1].sum(axis=1)[list(peaks)]

    if not peaks:
        return network
    # The square spends most of the search just above the peak, where the capacity usually lies.
    places, found, _ = minimum(errors, np.zeros(len(peaks)), np.full(len(peaks), 1.2))
    kept = zip(peaks, places, found, strict=True)
    return solved({d: place for d, place, error in kept if _better(error, least[d].sum(), counts[d], 1)})[0]


def unhindered(transfers: Transfers, network: NetworkFit, errors: np.ndarray) -> NetworkFit:
    """A client that only the server's link ever held back has a rate between its share and that link's whole.

    It is given their geometric mean, which is out by the least factor at worst.
    """
    for direction, key in enumerate(SHARED):
        if key not in network.shared or not transfers.measured[direction] or not transfers.sized[direction]:
            continue
        error, counts = errors[direction].sum(), transfers.by_client(transfers.known)[direction]
        # Real flows share unevenly, so a client may lag by about as much as the transfers stray from the fit.
        lag = np.clip(1.5 * np.sqrt(error / counts.sum()), _MISFIT, 0.15)
        whole = 1 / network.shared[key]
        middle = np.sqrt(whole * np.fmax(whole, transfers.quickest[direction]))
        for clients in np.array_split(np.argsort(network.pace[direction]), min(16, len(counts))):
            pace = network.pace.copy()
            pace[direction, clients] = middle[clients]
            freed = transfers.errors(replace(network, pace=pace))[direction].sum()
            if freed <= error + counts[clients].sum() * lag**2:
                network, error = replace(network, pace=pace), freed
    return network
