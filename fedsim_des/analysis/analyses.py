"""The analyses of a result folder, as its methods. The report and the export are made from these."""

import warnings
from collections.abc import Callable
from functools import cached_property, wraps
from typing import TYPE_CHECKING, Any, TypeVar, cast

import pandas as pd

from fedsim_des.analysis import prices
from fedsim_des.analysis.activity import Activity
from fedsim_des.analysis.curves import curves
from fedsim_des.analysis.folder import Folder
from fedsim_des.analysis.spread import spread
from fedsim_des.analysis.summary import speedup, summary
from fedsim_des.analysis.targets import to_target
from fedsim_des.analysis.trace import chrome_trace
from fedsim_des.core.errors import InputWarning

if TYPE_CHECKING:
    from fedsim_des.analysis.figures import Plots


_Analysis = TypeVar("_Analysis", bound=Callable[..., pd.DataFrame])


def _warning_if_unfinished(analysis: _Analysis) -> _Analysis:
    @wraps(analysis)
    def warned(folder: Folder, *args: Any, **options: Any) -> pd.DataFrame:
        if not vars(folder).get("_warned") and (missing := folder.unfinished):
            vars(folder)["_warned"] = True  # A notebook forgets at each cell which warnings it has shown.
            warnings.warn(missing, InputWarning, stacklevel=2)
        return analysis(folder, *args, **options)

    return cast(_Analysis, warned)


class Analyses(Folder):
    summary = _warning_if_unfinished(summary)
    speedup = _warning_if_unfinished(speedup)
    to_target = to_target
    curves = curves
    spread = spread
    cost_by_strategy = prices.cost_by_strategy
    chrome_trace = chrome_trace

    @cached_property
    def activity(self) -> Activity:
        """What the clients did: `time_breakdown`, `stragglers`, `waste`, `participation`, `fairness` and `groups`."""
        return Activity(self)

    @cached_property
    def plot(self) -> "Plots":
        """Figures: `curves`, `comparison`, `spread`, `sweep`, `time_breakdown`, `timeline`, `sampling` and more."""
        from fedsim_des.analysis.figures import Plots

        return Plots(self)
