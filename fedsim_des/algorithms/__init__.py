"""Algorithms: what the server and the clients compute. Importing a module registers its kinds."""

from fedsim_des.algorithms import asynchronous, fedavg, scaffold

__all__ = ["asynchronous", "fedavg", "scaffold"]
