"""Who solves I-CGM's subproblem, and who stands in when they cannot."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Ids, Reply, Selection

Choice = int | tuple[int, ...] | Literal["fastest"]
TYPICAL_STEPS = 20
"""The length of the solve by which clients are ranked."""


@dataclass
class Delegates:
    chosen: Ids
    ranking: Ids
    """The clients with data, by how soon their first reply says they would finish a solve, and then by size."""

    @classmethod
    def appoint(cls, choice: Choice, first: list[Reply], fed: Federation) -> "Delegates":
        """If none of the clients named holds data, the fastest takes their place for good."""
        seconds = np.full(fed.clients, np.inf)
        for reply in first:
            download, compute, upload = reply.phases
            seconds[reply.client] = download + TYPICAL_STEPS * compute + upload
        ranking = np.lexsort((-fed.shares, seconds))
        ranking = ranking[fed.shares[ranking] > 0]
        named = np.array(() if choice == "fastest" else choice, dtype=np.int64, ndmin=1)
        named = named[fed.shares[named] > 0]
        return cls(named if len(named) else ranking[:1], ranking)

    def attempts(self, fed: Federation, replace: bool) -> Iterator[Selection]:
        """Whom to ask, until one of them replies. The server picks a stand-in, so that contact is arbitrary."""
        while True:
            if len(present := self.chosen[fed.is_available(self.chosen)]):
                yield Selection(present, strategy="delegate")
            elif not (replace and fed.any_available()):
                fed.wait(None if replace else self.chosen)
                continue
            if replace:
                for client in self.ranking[fed.is_available(self.ranking) & ~np.isin(self.ranking, self.chosen)]:
                    if fed.is_available([client])[0]:
                        yield Selection(np.array([client]))


def parse_choice(value: object) -> object:
    """One clear message in place of one for each form that a choice can take."""
    ids = value if isinstance(value, list | tuple) else [value]
    whole = all(isinstance(each, int | np.integer) and not isinstance(each, bool) and each >= 0 for each in ids)
    if value != "fastest" and not (ids and whole and len(set(ids)) == len(ids)):
        raise ValueError("should be a client's id, a list of different ids, or `fastest`")
    return value
