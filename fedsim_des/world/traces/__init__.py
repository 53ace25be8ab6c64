"""Readers for measured link rates, availability, device speeds and job times. Importing this registers their kinds."""

from fedsim_des.world.traces import devices, rates, stays
from fedsim_des.world.traces.files import Reader

__all__ = ["Reader", "devices", "rates", "stays"]
