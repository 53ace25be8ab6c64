"""Cost by strategy, and the same runs at other prices."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedsim_des.analysis.folder import Folder, remembered

STRATEGIES = ("arbitrary", "random", "delegate")


@remembered
def cost_by_strategy(folder: Folder) -> pd.DataFrame:
    """A row per run: what its arbitrary, random and delegate contacts cost."""
    units = folder.sums("contacts", ["strategy", "price_factor"], _units).fillna(0)
    units = units.mask(pd.Series(folder.is_baseline(folder.runs)), axis=0)  # A baseline's cost is missing, not zero.
    return pd.concat([folder.runs[[*folder.keys, "seed"]], units * prices_of(folder, folder.runs)], axis=1)


def cost_until(folder: Folder, rounds: np.ndarray) -> pd.Series:
    """For each run, the cost of the contacts that it began up to its own entry of `rounds`."""

    def begun(contacts: pd.DataFrame) -> dict[str, pd.Series]:
        return _units(contacts[contacts["round"] <= rounds[contacts["run"]]])

    units = folder.sums("contacts", ["round", "strategy", "price_factor"], begun)
    return (units * prices_of(folder, folder.runs)).sum(axis=1)


def prices_of(folder: Folder, rows: pd.DataFrame) -> np.ndarray:
    """The price of each strategy, for each row of a table."""
    prices = np.array([[point["costs"][strategy] for strategy in STRATEGIES] for point in folder.points], float)
    return prices[folder.points_of(rows)]


def contact_costs(folder: Folder, contacts: pd.DataFrame) -> np.ndarray:
    """What contacts cost at the folder's prices."""
    return (pd.DataFrame(_units(contacts)).to_numpy(float) * prices_of(folder, contacts)).sum(axis=1)


def with_prices(point: Mapping[str, Any], prices: Mapping[str, float]) -> dict[str, Any]:
    """A sweep point of the manifest, at other prices."""
    return {**point, "costs": {**point["costs"], **prices}}


class ContactCounts:
    """For every cost in `runs` and `metrics`, how many contacts of each strategy it paid for."""

    def __init__(self, folder: Folder) -> None:
        contacts = pd.concat(folder.scan("contacts", ["contact", "round", "strategy", "cost", "price_factor"]))
        contacts = contacts.sort_values(["run", "contact"], ignore_index=True)
        self._positions = contacts.groupby("run").indices
        self._rounds, self._costs = contacts["round"].to_numpy(), contacts["cost"].to_numpy()
        self._units = pd.DataFrame(_units(contacts)).to_numpy(float)
        runs, metrics = folder.runs, folder.metrics
        every = np.arange(len(runs))
        self.units = {
            ("runs", "cost"): self._behind(every, runs["cost"], runs["rounds"] + 1),
            ("runs", "cost_to_target"): self._behind(every, runs["cost_to_target"], runs["rounds_to_target"]),
            ("metrics", "cost"): self._behind(folder.runs_of(metrics), metrics["cost"], metrics["round"]),
        }

    def _behind(self, runs: np.ndarray, costs: pd.Series, rounds: pd.Series) -> np.ndarray:
        units = np.full((len(runs), len(STRATEGIES)), np.nan)
        paid, until = costs.to_numpy(float), rounds.to_numpy(float)
        for run, rows in costs.groupby(runs).indices.items():
            own = self._positions.get(run, [])
            totals = np.append(0, self._costs[own].cumsum())
            # The total tells how many contacts there had been, unless some were free: then the round decides.
            least, most = np.searchsorted(totals, np.outer([1 - 1e-9, 1 + 1e-9], paid[rows] + 1e-300))
            least[paid[rows] == 0] = 0
            count = np.clip(np.searchsorted(self._rounds[own], until[rows], side="right"), least, most - 1)
            units[rows] = np.vstack([np.zeros(len(STRATEGIES)), self._units[own].cumsum(axis=0)])[count]
        units[np.isnan(paid) | (runs < 0)] = np.nan
        return units


def _units(contacts: pd.DataFrame) -> dict[str, pd.Series]:
    """Contacts of each strategy, weighted by the price profile."""
    factor = contacts["price_factor"].fillna(1)
    return {strategy: factor.where(contacts["strategy"] == strategy, 0) for strategy in STRATEGIES}
