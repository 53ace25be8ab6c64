"""Which of a trace's records each client gets."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.world.draws import Site

UNNAMED = ""
"""Stands for the client of a file that names none."""


def assign(site: Site, names: Sequence[Any]) -> np.ndarray:
    """Each client's place in `names`: that of its own name, or a dealt one if they are not the data's names."""
    # Public traces number their devices, and those numbers have nothing to do with the data's.
    if site.client_names is None or all(map(_is_bare_number, chain(site.client_names, names))):
        return site.deal(len(names))
    written = list(map(str, names))
    spelling = {name.casefold(): name for name in written} | {name: name for name in written}
    found = [spelling.get(name) or spelling.get(name.casefold(), UNNAMED) for name in map(str, site.client_names)]
    if not any(found):
        return site.deal(len(names))
    own = found[site.first : site.first + site.count]
    if missing := own.count(UNNAMED):
        name = f"'{site.client_names[site.first + own.index(UNNAMED)]}'"
        name += f" and {missing - 1:,} more" if missing > 1 else ""
        raise InputError(f"this trace names some of the data's clients, but has no usable record for {name}", ("path",))
    counts = Counter(written)
    if repeated := [name for name in own if counts[name] > 1]:
        raise InputError(f"more than one file has records for '{repeated[0]}'; join them in one file", ("path",))
    places = {name: place for place, name in enumerate(written)}
    return np.array([places[name] for name in own])


def _is_bare_number(name: Any) -> bool:
    return str(name).removeprefix("-").replace(".", "", 1).isdecimal()
