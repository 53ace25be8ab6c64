"""Samplers: who takes part in a round. Importing a module registers its kinds."""

from fedsim_des.samplers import adaptive, basic, oort, power_of_choice, tiered

__all__ = ["adaptive", "basic", "oort", "power_of_choice", "tiered"]
