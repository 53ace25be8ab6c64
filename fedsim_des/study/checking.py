"""What `check` tells about a study before it runs."""

import numpy as np

from fedsim_des.core.units import ticks
from fedsim_des.problems.describe import describe
from fedsim_des.study.setup import Setup
from fedsim_des.study.study import Study
from fedsim_des.study.tuning import tuning_seeds
from fedsim_des.world.world import online_counts

DAY = 86_400


def overview(study: Study) -> list[str]:
    """The size of the study, and the data and the fleet of its first seed at its first point."""
    scenario, setup = study.scenario, study.searches[0].setup
    seed, setting = scenario.seeds[0], setup.setting
    sizes = {"method": len(scenario.methods), "seed": len(scenario.seeds), "sweep point": len(study.points)}
    factors = " x ".join(_count(size, name) for name, size in sizes.items() if size > 1 or name != "sweep point")
    lines = [f"Study: {factors} = {_count(len(study.searches) * len(scenario.seeds), 'run')}"]
    if trials := sum(len(search.candidates) for search in study.searches if search.grid):
        seeds = len(tuning_seeds(scenario))
        lines.append(f"Tuning: {_count(trials, 'setting')} x {_count(seeds, 'seed')} = {trials * seeds:,} more runs")
    if instance := setup.instance(seed):
        lines += describe(instance)
        lines.append(f"Model: {setting.parameters:,} parameters, {setting.payload:,.0f} bytes on the wire")
    lines += _availability(study, setup, seed)
    lines.append(f"Memory: about {study.worker_bytes / 2**30:.1f} GiB for each worker")
    notes = dict.fromkeys(note for search in study.searches for note in search.setup.notes)
    return lines + [f"Note: {note}" for note in notes]


def _availability(study: Study, setup: Setup, seed: int) -> list[str]:
    if not any(group.availability for group in setup.scenario.fleet):
        return []
    horizon = setup.scenario.stop.time or DAY
    online = online_counts(setup.fleet(seed), seed, [ticks(horizon * part / 96) for part in range(96)])
    spread = f"fewest {online.min():,}, median {np.median(online):,.0f}, most {online.max():,}"
    lines = [f"Online over the first {horizon:,.0f} s: {spread} of {setup.setting.clients:,} clients"]
    for search in study.searches:
        method = search.candidates[0][1]
        wanted = getattr(method, "cohort", None) or getattr(method, "concurrency", None)
        if wanted and search.setup is setup:
            lines.append(
                f"  {search.name} wants {wanted:,}; too few are online {np.mean(online < wanted):.0%} of the time"
            )
    return lines


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
