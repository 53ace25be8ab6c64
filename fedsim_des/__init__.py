"""A discrete-event simulator of federated learning: which method reaches the target soonest, and at what cost?"""

from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedsim_des.analysis.results import Results

__version__ = "0.3.0"

# Loaded on first use, so that the command line starts at once.
_PUBLIC = {
    "study.running": ["run"],
    "calibration.calibrating": ["calibrate"],
    "calibration.profiling": ["profile"],
    "analysis.results": ["Results"],
    "scenario.schema": ["Scenario"],
    "core.errors": ["InputError"],
    "core.work": ["Descend", "Gradient", "Loss"],
    "core.units": ["Duration", "Size"],
    "federation.federation": ["Federation"],
    "federation.messages": ["Message"],
    "federation.channels": ["Channel"],
    "federation.compression": ["Compression"],
    "federation.combiners": ["Combiner"],
    "federation.records": ["Reply", "Selection"],
    "samplers.sampler": ["Sampler"],
    "algorithms.algorithm": ["Algorithm", "State"],
    "algorithms.shared.asynchronous": ["next_reply"],
    "algorithms.shared.schedules": ["Schedule"],
    "world.attacks": ["Attack"],
    "world.profiles": ["Profile"],
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = [*_HOME, "load"]


def load(folder: "str | PathLike") -> "Results":
    """Open a result folder."""
    return __getattr__("Results")(folder)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'fedsim_des' has no attribute '{name}'")
    return getattr(import_module(f"fedsim_des.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
