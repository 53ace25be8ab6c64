"""Samplers: who takes part in a round. Importing a module registers its kinds."""

from fedsim_des.samplers import basic

__all__ = ["basic"]
