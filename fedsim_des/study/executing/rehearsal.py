"""The noise that a `privacy.epsilon` needs. Time does not depend on numbers, so a timing-only run shows every turn."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from fedsim_des.federation.federation import Federation
from fedsim_des.federation.ledger import Rows
from fedsim_des.federation.records import Model, RunEnded
from fedsim_des.federation.simulation import Simulation


async def noise_for_epsilon(method: Any, real: Simulation) -> float:
    setting, nothing = replace(real.whole_setting, timing_only=True), Model(real.model.x[:0].copy())
    simulation = Simulation(setting, real.seams, real.fleet, real.instance, nothing, real.seed, Rows())
    fed = Federation(simulation)
    with suppress(RunEnded):
        state = await method.init(fed)
        while True:
            state = await method.step(state, fed)
            simulation.close_round(state.x)
            simulation.rows.standard.clear()
            totals = simulation.totals(quick=True)
            simulation.check_end(totals, simulation.progress(totals))
    assert simulation.mechanism
    return simulation.mechanism.noise_needed()
