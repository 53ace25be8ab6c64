"""What `check` tells about a study before it runs."""

import numpy as np

from fedsim_des.core.units import ticks
from fedsim_des.problems.describe import describe
from fedsim_des.study.planning.setup import Setup
from fedsim_des.study.planning.study import Study
from fedsim_des.study.planning.tuning import tuning_seeds
from fedsim_des.study.storing.manifest import treatment_notes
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
        lines.append(f"Model: {setting.layout.size:,} parameters, {setting.payload:,.0f} bytes on the wire")
    lines += _step_times(study, setup, seed)
    lines += _availability(study, setup, seed)
    lines.append(f"Memory: about {study.worker_bytes / 2**30:.1f} GiB for each worker")
    notes = dict.fromkeys(note for search in study.searches for note in search.case(0).notes)
    unequal = treatment_notes(search.case(0) for search in study.searches)
    return lines + [f"Note: {note}" for note in (*notes, *unequal)]


def _step_times(study: Study, setup: Setup, seed: int) -> list[str]:
    """What a rate of arithmetic or a device comes to for this model, at each batch size that the methods use."""
    if not setup.operations:
        return []
    sizes = (getattr(search.candidates[0][1], "batch_size", None) for search in study.searches if search.setup is setup)
    batches = sorted({size for size in sizes if isinstance(size, int)}) or [1]
    fleet = setup.fleet(seed)
    times = [fleet.step_times(batch) for batch in batches]
    lines = [f"Compute: {setup.operations.flops():,.0f} FLOP to train on a sample"]
    for index, part in enumerate(fleet.parts):
        if part.group.follows_model:
            steps = (f"{_spread(each[index])} at batch {batch}" for batch, each in zip(batches, times, strict=True))
            lines.append(f"  {part.name}: a step takes {', '.join(steps)}")
            if part.group.compute is None and part.group.device and part.group.device.error:
                lines.append(f"    {part.group.device.name}: {part.group.device.error}")
    return lines


def _spread(seconds: np.ndarray) -> str:
    low, middle, high = (
        f"{each:.3g} s" if each >= 1 else f"{each * 1e3:.3g} ms"
        for each in np.sort(seconds)[[0, len(seconds) // 2, -1]]
    )
    return middle if low == high else f"{middle} (median; {low} to {high})"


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
