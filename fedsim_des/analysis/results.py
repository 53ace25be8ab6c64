"""`Results`: what `fedsim_des.run` and `fedsim_des.load` return."""

from functools import cached_property
from math import inf, nan
from numbers import Real
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

from fedsim_des.analysis import prices
from fedsim_des.analysis.analyses import Analyses
from fedsim_des.analysis.client_models import own_tensors
from fedsim_des.analysis.folder import WhichPoint
from fedsim_des.analysis.scaler import Scaler
from fedsim_des.analysis.summary import paired
from fedsim_des.analysis.targets import Wanted
from fedsim_des.core.errors import InputError
from fedsim_des.core.stored import load_model, naming_damage
from fedsim_des.core.tables import model_path, point_id

if TYPE_CHECKING:
    import torch


class Results(Analyses):
    """A study's tables, read when first used, the analyses of them, and the models that it trained."""

    def __repr__(self) -> str:
        return f"<Results of '{self.manifest['name']}' in {self.folder}: {', '.join(self.methods)}>"

    def model(
        self, method: str, seed: int | None = None, point: WhichPoint = None, *, client: int | str | None = None
    ) -> dict[str, "torch.Tensor"]:
        """The final `state_dict` of a run; by default, of the first seed. With `client`, that client's own model."""
        run = self.runs.iloc[index := self.run_index(method, seed, point)]
        path = model_path(self.folder, self.points[self.point_index(point)]["values"], method, int(run["seed"]))
        if not path.is_file() and path.name not in self._written.get("models", ()):
            cause = "the study is timing-only" if self.manifest["timing_only"] else f"its status is {run['status']}"
            raise InputError(f"no model was saved for '{method}' with seed {run['seed']}: {cause}")
        state = load_model(path) | own_tensors(self, index, path, client)
        # Arrays that have only their numbers, as a Flower app's may, are matched to a model by their order.
        return {key: state[key] for key in sorted(state, key=int)} if all(map(str.isdecimal, state)) else state

    def scaler(self, seed: int | None = None, point: WhichPoint = None) -> Scaler:
        """The `mean` and `scale` that `standardize` used for a seed. Its `transform` turns raw rows into inputs."""
        with naming_damage(path := self._instance_file("scaler", seed, point)):
            return Scaler(path)

    def rows(self, seed: int | None = None, point: WhichPoint = None) -> pd.DataFrame:
        """The `split` and the `client` that a seed gave each row of the data, in the data's own order.

        Rows of the data's own test split follow the others: `source` tells them apart, and `row` counts in each.
        """
        with naming_damage(path := self._instance_file("rows", seed, point)):
            rows = pq.read_table(path, page_checksum_verification=True)
        return rows.to_pandas().astype({"source": str, "split": str})

    def class_names(self, point: WhichPoint = None) -> list[Any] | None:
        """The data's label for each class, in the order of the model's outputs; None if they have no names."""
        return self._names("class_names", point)

    def feature_names(self, point: WhichPoint = None) -> list[str] | None:
        """For a table, the column behind each of the model's inputs; otherwise None."""
        return self._names("feature_names", point)

    def reprice(
        self, *, arbitrary: float | None = None, random: float | None = None, delegate: float | None = None
    ) -> "Results":
        """The same runs with every cost at other prices. Each run still stops where it did; nothing is written."""
        given = dict(zip(prices.STRATEGIES, (arbitrary, random, delegate), strict=True))
        changed = {strategy: price for strategy, price in given.items() if price is not None}
        for strategy, price in changed.items():
            if not isinstance(price, Real) or not 0 <= float(price) < inf:
                raise InputError(f"the {strategy} price must be a finite number from 0, not {price!r}")
        return _Repriced(self, changed)

    def crossover(self, first: str, second: str, target: Wanted = None, point: WhichPoint = None) -> pd.Series:
        """The `ratio` C_A/C_R at which two methods cost the same to the target, and which is cheaper on each side.

        C_R and the delegate's price stay as they are. The ratio is NaN if one is cheaper from 0.001 to 1,000,000.
        """
        from scipy.optimize import brentq

        one, other = self.case(first, point), self.case(second, point)
        random = self.points[one.point]["costs"]["random"]

        def advantage(log_ratio: float) -> float:
            amounts = self.reprice(arbitrary=random * 10**log_ratio).to_target(target)
            return paired(amounts, "cost", other.runs, one.runs)["speedup"] - 1

        grid = np.arange(-3.0, 7.0)
        signs = np.sign([advantage(log_ratio) for log_ratio in grid])
        if np.isnan(signs).any():
            cause = "too few of their seeds reached the target within the budget"
            raise InputError(f"'{first}' and '{second}' cannot be compared by cost: {cause}")
        names: dict[float, Any] = {1: first, -1: second, 0: None}
        flips = np.flatnonzero(signs * signs[0] < 0)
        if not len(flips):
            ratio, above = nan, signs[0]
        else:
            ratio, above = 10 ** brentq(advantage, grid[flips[0] - 1], grid[flips[0]], xtol=1e-9), -signs[0]
        return pd.Series(
            {"ratio": ratio, "cheaper_below": names[signs[0]], "cheaper_above": names[above]}, dtype=object
        )

    def export(self, folder: str | Path) -> list[Path]:
        """Write the summary as CSV and LaTeX, the report's figures as PDF, and a Chrome trace, into `folder`."""
        from fedsim_des.analysis.export import export

        return export(self, folder)

    def _names(self, key: str, point: WhichPoint) -> list[Any] | None:
        """A sweep needs no `point` if its points agree."""
        names = [each.get(key) for each in self.points]
        return names[0 if point is None and names.count(names[0]) == len(names) else self.point_index(point)]

    def _instance_file(self, kind: str, seed: int | None, point: WhichPoint) -> Path:
        """A sweep needs no `point` if its points agree."""
        seed = self._seeds[0] if seed is None else seed
        if seed not in self._seeds:
            raise InputError(f"the study has no seed {seed!r}. It has: {', '.join(map(str, self._seeds))}")
        owner = {point_id(at["values"], name): index for index, at in enumerate(self.points) for name in at["methods"]}
        files = {
            owner.get(part.partition("-")[0]): name
            for part, receipt in self._receipts.items()
            if (name := receipt.instances.get(str(int(seed)), {}).get(kind))
        }
        agree = point is None and len({files.get(index) for index in range(len(self.points))}) == 1
        if name := files.get(index := 0 if agree else self.point_index(point)):
            return self.folder / name
        if not self.manifest.get("saves_instances"):
            cause = "the folder was written by a release that did not save them. Run the study again into a new folder"
        elif self.points[index]["definition"].get("problem") is None:
            cause = "the study has no `problem`"
        else:
            cause = "the run that saves them crashed or has not finished. Run the study again to resume it"
        raise InputError(f"no rows or scaler were saved for seed {seed}: {cause}")

    @cached_property
    def _counts(self) -> prices.ContactCounts:
        return prices.ContactCounts(self)


class _Repriced(Results):
    def __init__(self, source: Results, changed: dict[str, float]) -> None:
        super().__init__(source.folder)
        self._source, self._counts, self._datasets = source, source._counts, source._datasets
        self.points = [prices.with_prices(point, changed) for point in source.points]
        # A failed run counts as having spent the budget, so the budget must be in the new prices too.
        at = source.points_of(source.runs)
        growth = self.runs["cost"].groupby(at).max() / source.runs["cost"].groupby(at).max()
        for index, factor in growth.items():
            stop = self.points[index]["stop"]
            self.points[index]["stop"] = {**stop, "cost": (stop.get("cost") or nan) * factor}

    def table(self, name: str) -> pd.DataFrame:
        if name not in ("runs", "metrics", "contacts"):
            return super().table(name)
        rows = getattr(self._source, name)
        if name == "contacts":
            return rows.assign(cost=prices.contact_costs(self, rows))
        each = prices.prices_of(self, rows)
        units = {column: counts for (table, column), counts in self._counts.units.items() if table == name}
        return rows.assign(**{column: (counts * each).sum(axis=1) for column, counts in units.items()})
