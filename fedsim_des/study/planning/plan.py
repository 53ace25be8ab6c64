"""What a study consists of: cases, each run on groups of seeds."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from fedsim_des.algorithms.algorithm import Algorithm, ever_contacted
from fedsim_des.core.layout import Layout
from fedsim_des.core.tables import MOST_FINE_TUNED_BYTES, point_id
from fedsim_des.federation.combiners import Sum
from fedsim_des.federation.personal import personal_names
from fedsim_des.study.planning.setup import Setup

LARGEST_GROUP = 10
LARGEST_DEVICE_GROUP = 100
LARGE_FLEET = 10_000
ENTRY_BYTES = 300
"""What Python adds to one client's personal tensors."""
GROUP_BYTES, DEVICE_GROUP_BYTES = 2**29, 2**33
"""The most that the runs of a group of several may hold between them."""


@dataclass(frozen=True)
class Case:
    """One method at one point of the sweep."""

    setup: Setup
    name: str
    method: Algorithm
    tuning: dict[str, Any] | None = None
    """For a tuned method, the search that chose it."""

    @cached_property
    def id(self) -> str:
        return point_id(self.setup.values, self.name)

    @property
    def keys(self) -> dict[str, Any]:
        """The constant columns of its rows."""
        return {"method": self.name} | self.setup.values

    @property
    def notes(self) -> list[str]:
        return [*self.setup.notes, *(f"{self.name}: {note}" for note in self.method.caveats(self.setup.setting))]

    @property
    def state_bytes(self) -> int:
        """An estimate of the model-sized vectors that one run holds."""
        setting = self.setup.setting
        vectors = 0 if setting.timing_only else self._with_method + self._in_channels + 8
        return vectors * setting.layout.size * setting.layout.value_bytes + self._on_clients

    @property
    def _on_clients(self) -> int:
        """The bytes of personal tensors on the clients that a run is expected to reach, or of fine-tuned models."""
        setting, method, seams = self.setup.setting, self.method, self.method.seams()
        if setting.timing_only or not seams.has_client_models:
            return 0
        layout, clients = setting.layout, setting.clients
        own = layout.without({*layout.parameters, *layout.buffers} - personal_names(seams.personal, layout))
        size = own.size * own.value_bytes + 8 * Layout(own.buffers, 8).size + ENTRY_BYTES * bool(seams.personal)
        replies = getattr(method, "buffer", None) or getattr(method, "cohort", None) or method.applies_replies_alone
        rounds = setting.stop.rounds
        unreached = max(0, 1 - replies / clients) ** rounds if rounds and isinstance(replies, int) and replies else 0
        saved = clients * layout.bytes if seams.fine_tune else 0
        # Saving them takes two copies more than a checkpoint's: stacked, and then encoded.
        return 2 * round(clients * (1 - unreached) * size) + 2 * saved * (saved <= MOST_FINE_TUNED_BYTES)

    @property
    def _with_method(self) -> int:
        """Any combiner but the sum has a copy of the replies that it combines."""
        held = self.method.vectors_held(self.setup.setting)
        if isinstance(self.method.seams().combiner, Sum):
            return held
        return held + (getattr(self.method, "buffer", None) or getattr(self.method, "cohort", None) or held)

    @property
    def _in_channels(self) -> int:
        """The vectors that clients keep for their channels. A round reaches no more of them than it holds vectors."""
        setting, kept = self.setup.setting, sum(each.vectors_kept() for each in self.method.seams().up.values())
        return kept * ever_contacted(self.method.vectors_held(setting) or setting.clients, setting)

    @property
    def run_bytes(self) -> int:
        """What each further seed of a group adds: its vectors, and its data if that is its own."""
        return self.state_bytes + self.setup.data_bytes * self.setup.data_per_seed

    def group_size(self, seeds: int, device: str = "cpu") -> int:
        """How many seeds advance together. The last bits of a result depend on it, so the workers have no say."""
        if self.method.self_contained:
            return 1
        if self.setup.setting.clients > LARGE_FLEET or (device == "cpu" and not self.setup.light):
            return 1
        most, room = (LARGEST_GROUP, GROUP_BYTES) if device == "cpu" else (LARGEST_DEVICE_GROUP, DEVICE_GROUP_BYTES)
        most = max(1, min(most, room // max(1, self.run_bytes)))
        return math.ceil(seeds / max(2, math.ceil(seeds / most))) if device == "cpu" else min(seeds, most)


@dataclass(frozen=True)
class SeedGroup:
    """Runs that are computed, saved and resumed as a whole."""

    case: str
    seeds: tuple[int, ...]
    describes: tuple[int, ...]
    """The seeds whose rows of the clients table it writes."""

    @property
    def id(self) -> str:
        return f"{self.case}-{self.seeds[0]:06}"


@dataclass(frozen=True)
class Plan:
    cases: dict[str, Case]
    seeds: tuple[int, ...]
    device: str
    engine: str = "auto"

    @cached_property
    def setups(self) -> list[Setup]:
        return list({id(case.setup): case.setup for case in self.cases.values()}.values())

    @cached_property
    def extra_columns(self) -> dict[str, list[str]]:
        """The columns that depend on the scenario. Every part of a table has them all, whichever point wrote it."""
        return {
            "metrics": list(dict.fromkeys(name for setup in self.setups for name in setup.metrics)),
            "clients": list(dict.fromkeys(name for setup in self.setups for name in setup.client_columns)),
        }

    def groups(self, existing: list[SeedGroup]) -> list[SeedGroup]:
        """The groups that a folder already has, and new ones for the runs that it lacks."""
        groups = list(existing)
        planned = {(group.case, seed) for group in groups for seed in group.seeds}
        described: set[Any] = {(id(self.cases[group.case].setup), seed) for group in groups for seed in group.describes}
        # A seed is described by its first run, which should be one that reads the problem's data.
        for case in sorted(self.cases.values(), key=lambda case: case.method.self_contained):
            seeds = [seed for seed in self.seeds if (case.id, seed) not in planned]
            size = case.group_size(len(self.seeds), self.device)
            for first in range(0, len(seeds), size):
                members = tuple(seeds[first : first + size])
                describes = tuple(seed for seed in members if (id(case.setup), seed) not in described)
                described.update((id(case.setup), seed) for seed in describes)
                groups.append(SeedGroup(case.id, members, describes))
        return groups

    def portable(self) -> "Plan":
        """The same plan, for workers that share no disk with this machine."""
        setups = {id(setup): setup.portable() for setup in self.setups}
        return replace(
            self, cases={key: replace(case, setup=setups[id(case.setup)]) for key, case in self.cases.items()}
        )
