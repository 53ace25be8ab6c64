"""What a log cannot determine, in words, and what would settle it."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from scipy.stats import binomtest

from fedsim_des.calibration.deployment import Deployment
from fedsim_des.calibration.network import LINKS, SHARED, SIZES

_UNEVEN = 1.25
"""Real flows on one link stray from their fair times by up to about this factor."""


def open_questions(deployment: Deployment) -> list[str]:
    return [*_compute(deployment), *_links(deployment), *_latency(deployment), *_jobs(deployment)]


def _some(deployment: Deployment, marked: np.ndarray) -> str:
    names = [deployment.names[client] for client in np.flatnonzero(marked)]
    if marked.all():
        return "every client"
    return f"client{'s' * (len(names) > 1)} {', '.join(names[:5])}" + f" and {len(names) - 5} more" * (len(names) > 5)


def _compute(deployment: Deployment) -> Iterator[str]:
    compute = deployment.compute
    if not (compute.overhead.any() or compute.each.any()):
        yield "Cannot determine compute: the log has no time for it."
    elif compute.unit is None:
        yield "Cannot determine the time of a step: the log has no steps or samples, so `compute` is that of a job."
    elif not compute.parted.all():
        taken = "is taken from the other clients" if compute.overhead[~compute.parted].any() else "is taken to be 0"
        yield (
            f"Cannot tell the fixed overhead from the time for the {compute.unit} of "
            f"{_some(deployment, ~compute.parted)}, whose jobs all did about the same work. It {taken}, so times for "
            f"other numbers of {compute.unit} may be wrong. Give --overhead, or log a round with another number."
        )
    if compute.stragglers:
        jobs = round(len(compute.misses) / (1 - compute.stragglers["probability"]))
        low, high = binomtest(slow := jobs - len(compute.misses), jobs).proportion_ci()
        if high > 1.5 * low:
            yield (
                f"Cannot determine the stragglers' chance, beyond {low:.2%} to {high:.2%} (95% confidence, from {slow} "
                f"of {jobs} jobs). A round waits for its slowest job, so try both ends, or log more rounds."
            )
    if compute.warm_up > 1:
        yield f"First jobs computed for {compute.warm_up:.2f} times as long as later ones, and were left out."


def _links(deployment: Deployment) -> Iterator[str]:
    transfers, network = deployment.transfers, deployment.network
    if transfers.summed:
        yield "Cannot tell downloads from uploads: the log has only their sum, so both have one rate."
    slower = transfers.times(replace(network, pace=network.pace * 1.3)), transfers.times(network)
    felt = np.divide(*(transfers.by_client(transfers.typical * times) + 1e-12 for times in slower)) - 1
    unseen = {}
    for direction, (link, size, key) in enumerate(zip(LINKS, SIZES, SHARED, strict=True)):
        if not transfers.measured[direction]:
            if not network.pace[direction].any():
                yield f"Cannot determine the {link} rate: any time for it counts as compute, whatever the payload."
            continue
        if not transfers.sized[direction]:
            yield f"Cannot determine the {link} rate without {size} or --payload: it is a duration for any payload."
            continue
        if (hidden := (felt[direction] < 0.03) & (transfers.by_client(transfers.known)[direction] > 0)).any():
            yield (
                f"Cannot determine the {link} rate of {_some(deployment, hidden)}: the latency or the server's link "
                "set the times, so other payloads and smaller cohorts may be wrong. Log a larger "
                "payload, or fewer clients at once."
            )
        if key not in network.shared and not transfers.summed and (peak := transfers.peak(direction)):
            unseen[f"--{key}"] = f"{key} is at least {peak * 8e-6:.3g} Mbit/s"
            yield from _congested(deployment, direction, peak)
    if unseen:
        yield (
            f"Cannot determine the server's links, beyond that {' and '.join(unseen.values())}. If they held these "
            f"transfers back, other cohorts will be wrong: give {' or '.join(unseen)}, or log other cohorts too."
        )


def _congested(deployment: Deployment, direction: int, peak: float) -> Iterator[str]:
    """Slow links, and fast ones behind a full server link, give the same times. Say how far apart the two are."""
    transfers, network = deployment.transfers, deployment.network
    pace = network.pace.copy()
    pace[direction] = 1 / peak
    times = transfers.times(replace(network, pace=pace, shared=network.shared | {SHARED[direction]: peak}))
    logged, shared = (transfers.by_client(transfers.typical * each)[direction] for each in (transfers.seen, times))
    held = (logged > 0) & (logged < _UNEVEN * shared)
    if held.sum() >= 2 and (faster := np.median(network.pace[direction, held]) * peak) > _UNEVEN:
        yield (
            f"The {LINKS[direction]}s of {_some(deployment, held)} took no longer than a full {SHARED[direction]} of "
            f"{peak * 8e-6:.3g} Mbit/s would explain. If that held them back, their own links may be {faster:.1f} "
            "times as fast as fitted, and the fit is right only for the logged cohort."
        )


def _latency(deployment: Deployment) -> Iterator[str]:
    transfers, network = deployment.transfers, deployment.network
    if not (transfers.measured & transfers.sized).any():
        return
    if not deployment.latency_known and not transfers.sizes_vary:
        size, most = np.median(transfers.sizes[transfers.known]), np.median(transfers.most_latency(network))
        yield (
            f"Cannot tell latency from link rate: transfers of about {size / 1e3:,.0f} kB fit any latency up to about "
            f"{most * 1e3:,.0f} ms. It is taken to be 0, so times for other payloads may be wrong. Give --latency, "
            "half of a ping, or log a round with another payload."
        )
    elif network.latency.any() and network.transport == {"kind": "tcp"} and deployment.known.transport is None:
        yield "CUBIC on kept connections is assumed, as no transport fits better. If that is wrong, give --transport."


def _jobs(deployment: Deployment) -> Iterator[str]:
    jobs = deployment.jobs
    done = np.bincount(jobs["client"], jobs["outcome"] == "used", len(deployment.names))
    if not done.all():
        yield f"No job of {_some(deployment, done == 0)} arrived: what is missing is taken from other clients."
    if done.max() < 3:
        yield "Cannot determine jitter: no client has three jobs."
    if late := (jobs["outcome"] == "late").sum():
        yield f"{late} jobs were cut off, so the slowest times are missing and the fleet may be too fast."
    if not (jobs["outcome"] == "dropped").any():
        yield "No job was lost. If the log leaves out lost jobs, add their rows, with empty times, to fit `dropout`."
