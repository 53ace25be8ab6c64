"""Limits on the adaptive sampler's q."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Annotated

from pydantic import Field

from fedsim_des.core.errors import InputError
from fedsim_des.core.options import Options, Probability
from fedsim_des.core.units import Energy, Positive
from fedsim_des.federation.oracle import Amount
from fedsim_des.federation.setting import Setting
from fedsim_des.samplers import convex, optimal
from fedsim_des.samplers.draws import Floats

MOST_CLIENTS = 5_000
RELAXATION = 1.25


class Limits(Options):
    """Limits on q. The pilots, which are uniform and weighted, do not follow them."""

    floor: Probability = 0
    """The least probability of a client in each draw."""
    cap: Probability = 1
    """The greatest."""
    energy: Annotated[Energy, Positive] | None = None
    """A round's expected energy, with a client counted as often as it is drawn."""
    money: float | None = Field(None, gt=0)
    """A round's expected money, counted in the same way."""

    @property
    def amounts(self) -> dict[Amount, float]:
        limits: dict[Amount, float | None] = {"energy": self.energy, "money": self.money}
        return {name: most for name, most in limits.items() if most}

    def check(self, setting: Setting) -> None:
        clients = setting.clients
        if clients > MOST_CLIENTS:
            raise InputError(f"limits need a convex solver, which takes at most {MOST_CLIENTS:,} clients", ("limits",))
        for key, impossible in (("floor", self.floor * clients >= 1), ("cap", self.cap * clients < 1)):
            if impossible:
                side = "below" if key == "floor" else "at least"
                raise InputError(
                    f"{clients} probabilities sum to 1, so this must be {side} 1/{clients}", ("limits", key)
                )
        for key, known, needs in (("energy", setting.has_power, "power"), ("money", setting.has_price, "price")):
            if key in self.amounts and not known:
                raise InputError(f"this limit needs `{needs}` in the fleet", ("limits", key))

    def solver(self, per_job: Mapping[Amount, Floats], draws: int) -> optimal.Solver:
        """Solves P3 within the limits. Amounts that no q can keep to are raised by a quarter until one can."""

        def solve(times: Floats, importance: Floats, c: float, most_variance: float) -> Floats:
            # Empty clients are left out, and the rest must still sum to 1.
            q, cap = optimal.solve(times, importance, c, most_variance), max(self.cap, 1.001 / len(times))
            for tries in range(200):
                rows = [(per_job[name] * draws, most * RELAXATION**tries) for name, most in self.amounts.items()]
                if self.floor <= q.min() and q.max() <= cap and all(q @ row <= most for row, most in rows):
                    return q
                with suppress(convex.InfeasibleError):
                    return convex.scan(times, importance, c, most_variance, floor=self.floor, cap=cap, limits=rows)
            raise convex.InfeasibleError(f"no q meets the limits {self}")

        return solve
