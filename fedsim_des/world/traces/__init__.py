"""Readers for measured link rates, availability, device speeds and job times. Importing this registers their kinds."""

from fedsim_des.world.traces import devices, rates, stays

__all__ = ["devices", "rates", "stays"]
