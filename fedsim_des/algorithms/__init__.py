"""Algorithms: what the server and the clients compute. Importing a module registers its kinds."""

from fedsim_des.algorithms import (
    baselines,
    fedasync,
    fedavg,
    fedbuff,
    feddyn,
    gd,
    hierarchical,
    saber,
    scaffnew,
    scaffold,
)
from fedsim_des.algorithms.icgm import method as icgm_method
from fedsim_des.algorithms.time_aware import method as time_aware_method

__all__ = [
    "baselines",
    "fedasync",
    "fedavg",
    "fedbuff",
    "feddyn",
    "gd",
    "hierarchical",
    "icgm_method",
    "saber",
    "scaffnew",
    "scaffold",
    "time_aware_method",
]
