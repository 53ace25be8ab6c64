"""Algorithms: what the server and the clients compute. Importing a module registers its kinds."""

from fedsim_des.algorithms import asynchronous, fedavg, feddyn, gd, icgm, saber, scaffnew, scaffold, time_aware

__all__ = ["asynchronous", "fedavg", "feddyn", "gd", "icgm", "saber", "scaffnew", "scaffold", "time_aware"]
