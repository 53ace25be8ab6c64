"""Refuse data that cannot fit before any of it is allocated."""

import psutil

from fedsim_des.core.errors import InputError


def require_memory(nbytes: float, what: str, advice: str, key: tuple[str, ...] = ()) -> None:
    """One data set may take half of the machine's memory: reading and training need the rest."""
    limit = psutil.virtual_memory().total / 2
    if nbytes > limit:
        raise InputError(
            f"{what} would take {in_units(nbytes)}, more than half of this machine's memory ({in_units(limit)}). "
            + advice,
            key,
        )


def in_units(nbytes: float) -> str:
    """A size for people to read."""
    scale, unit = (1e9, "GB") if nbytes >= 1e9 else (1e6, "MB") if nbytes >= 1e6 else (1e3, "kB")
    return f"{nbytes / scale:,.1f} {unit}"
