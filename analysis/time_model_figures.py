"""Draws the pictures of docs/time-model.md from the simulated world: `python analysis/time_model_figures.py`."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from pydantic import TypeAdapter

from fedsim_des.core.units import NS, ticks
from fedsim_des.world.fleet import Fleet, FleetSpec, Server
from fedsim_des.world.job import Job
from fedsim_des.world.profiles import FactorProfile, Timeline
from fedsim_des.world.world import World, online_counts

IMAGES = Path(__file__).parents[1] / "docs" / "images"
MB = 1e6
PHASES = {"download": "#56B4E9", "compute": "#E69F00", "upload": "#009E73"}


def make_world(groups: Any, clients: int, **server: Any) -> World:
    fleet = Fleet(TypeAdapter(FleetSpec).validate_python(groups), clients, seed=0)
    return World(fleet, Server(**server), seed=0, payload=MB)


def run_until(world: World, seconds: float) -> None:
    while world.advance(ticks(seconds)):
        pass


def draw_job(axes: Axes, job: Job) -> None:
    marks = [job.end if mark is None else mark for mark in (job.start, job.download_end, job.compute_end, job.end)]
    times = np.array(marks) / NS
    for (phase, colour), start, end in zip(PHASES.items(), times, times[1:], strict=False):
        axes.barh(job.client, end - start, 0.6, start, color=colour, label=None if job.client else phase)
    axes.text(times[-1] + 0.1, job.client, f"{job.fate} at {times[-1]:g} s", va="center")


def jobs() -> Figure:
    cases = {
        "undisturbed": {},
        "half speed from 2 s": {"speed": {"kind": "steps", "points": [[0, 1], [2, 0.5]]}},
        "outage from 5 s to 8 s": {"upload": {"kind": "steps", "points": [[0, 1], [5, 0], [8, 1]], "base": "2s"}},
        "offline at 3 s": {"availability": {"kind": "windows", "online": [[0, 3]]}},
        "straggler, deadline 10 s": {"stragglers": {"probability": 1, "slowdown": 4}},
        "the same, partial work": {"stragglers": {"probability": 1, "slowdown": 4}},
    }
    usual = {"count": 1, "download": "1s", "compute": "0.3s/step", "upload": "2s"}
    world = make_world([usual | case for case in cases.values()], len(cases))
    sent = [Job(client, client, 10, 100, MB, MB) for client in range(len(cases))]
    sent[-1].finish_by = ticks(10)
    world.start(sent)
    run_until(world, 10)
    world.cancel(sent[-2])
    figure, axes = plt.subplots(figsize=(8, 3), layout="constrained")
    for job in sent:
        draw_job(axes, job)
    axes.set(yticks=range(len(cases)), yticklabels=cases, xlabel="seconds", xlim=(0, 13), ylim=(len(cases) - 0.5, -0.5))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    return figure


def shared_link() -> Figure:
    limits, sizes, times = (1, 9, 4), (4, 5, 9), np.linspace(0, 4.5, 226)

    def moved_by(time: float) -> list[float]:
        world = make_world({"upload": [f"{limit}MB/s" for limit in limits]}, 3, ingress="6MB/s")
        sent = [Job(client, client, 1, 1, 0, size * MB) for client, size in enumerate(sizes)]
        world.start(sent)
        run_until(world, time)
        for job in [job for job in sent if job.fate is None]:
            world.cancel(job)
        return [job.bytes_up / MB for job in sent]

    rates = np.diff([moved_by(time) for time in times], axis=0).T / np.diff(times)
    labels = [f"{size} MB, own link {limit} MB/s" for size, limit in zip(sizes, limits, strict=True)]
    figure, axes = plt.subplots(figsize=(8, 2.8), layout="constrained")
    axes.stackplot(times[:-1], rates, labels=labels, step="post", colors=["#0072B2", "#CC79A7", "#999999"])
    axes.axhline(6, color="black", linestyle="--", label="ingress")
    axes.set(xlabel="seconds", ylabel="MB/s", xlim=(0, 4.5), ylim=(0, 6.5))
    figure.legend(loc="outside right center", frameon=False)
    return figure


def profiles() -> Figure:
    figure, panels = plt.subplots(2, 2, figsize=(8, 4), layout="constrained")
    for axes, (kind, hours) in zip(
        panels.flat, {"steps": 0.5, "diurnal": 48, "markov": 0.5, "drift": 2}.items(), strict=True
    ):
        path, times = Timeline(TypeAdapter(FactorProfile).validate_python(kind), seed=0), np.linspace(0, hours, 2000)
        axes.step(times, [path.at(ticks(time * 3600)) for time in times], where="post")
        axes.set(title=kind, xlabel="hours", ylabel="factor", ylim=(0, None))
    return figure


def availability() -> Figure:
    models = {
        "windows": {"kind": "windows", "online": [["0h", "6h"], ["12h", "15h"]], "period": "24h"},
        "markov": {"kind": "markov", "mean_online": "3h", "mean_offline": "2h"},
        "diurnal": {"kind": "diurnal", "peak": "2h"},
    }
    figure, panels = plt.subplots(2, 3, figsize=(8, 3.8), layout="constrained", sharex=True, sharey="row")
    hours = np.linspace(0, 48, 577)
    for (above, below), (kind, model) in zip(panels.T, models.items(), strict=True):
        world, online = make_world({"availability": model}, 1000), []
        for hour in hours:
            run_until(world, hour * 3600)
            online.append(world.online(np.arange(12)))
        above.pcolormesh(hours, range(12), np.transpose(online), cmap="Blues", vmin=0, vmax=1.4)
        above.set_title(kind)
        below.plot(hours, online_counts(world.fleet, 0, [ticks(hour * 3600) for hour in hours]))
        below.set(xlabel="hours", xticks=range(0, 49, 12))
    panels[0, 0].set(ylabel="client (blue: online)", yticks=range(0, 12, 2))
    panels[1, 0].set_ylabel("online, of 1,000")
    return figure


if __name__ == "__main__":
    IMAGES.mkdir(exist_ok=True)
    plt.rcParams.update({"axes.spines.top": False, "axes.spines.right": False})
    for picture in (jobs, shared_link, profiles, availability):
        picture().savefig(IMAGES / f"time-{picture.__name__.replace('_', '-')}.png", dpi=110)
