"""Readers for measured link rates, availability, device speeds and job times. Importing this registers their kinds."""

from fedsim_des.world.traces import availability, devices, rates
from fedsim_des.world.traces.files import Reader

__all__ = ["Reader", "availability", "devices", "rates"]
