"""Samplers: who takes part in a round. Importing a module registers its kinds."""

from fedsim_des.samplers import basic, oort, power_of_choice, tiered
from fedsim_des.samplers.adaptive import sampler as adaptive_sampler

__all__ = ["adaptive_sampler", "basic", "oort", "power_of_choice", "tiered"]
