"""Adaptive client sampling (Luo et al., INFOCOM 2022). See `optimal` for its mathematics, and `algorithms.pilots`."""

from dataclasses import replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply
from fedsim_des.federation.setting import Setting
from fedsim_des.samplers import guard, optimal
from fedsim_des.samplers.draws import Floats
from fedsim_des.samplers.estimates import Estimate, job_sizes
from fedsim_des.samplers.limits import Limits
from fedsim_des.samplers.statistical import Columns, Knowledge, Statistical

MEASUREMENTS = 3
"""Outside the pilots and the online form, only a client's first so many jobs count, so q comes to rest."""
NEVER = 1e12
"""Stands in for the endless job of a client whose link or device has a rate of zero."""


class Adaptive(Statistical, kind="adaptive"):
    """Draws from the q that minimises `(sum q_i t_i) (sum (p_i G_i)^2 / q_i + c)`, a bound on the time to a target.

    A uniform and a weighted pilot first estimate c, the gradient norms G_i and the job times t_i.
    """

    c: float | None = Field(None, ge=0)
    """The bound's beta / alpha, in units of a squared gradient norm. Giving it skips the pilots."""
    pilot: Literal["charged", "free", "none"] | None = None
    """`charged` pilots take time and cost, and training goes on from their best model. `free` is the paper's
    accounting: only their estimates survive. By default `charged`, or `none` with `c` or `online`."""
    pilot_rounds: Annotated[int, Field(ge=1, le=100_000)] | None = None
    """The most rounds of each pilot. By default 4 if charged and 50 if free, or 200 with `losses`."""
    losses: Annotated[tuple[float, ...], Field(min_length=1)] | None = None
    """The training losses to which the pilots race. By default, five from the range that both cover."""
    times: Literal["measured", "oracle"] = "measured"
    """The server times the jobs it sends, or is told every client's mean time, as in the paper."""
    objective: Literal["surrogate", "exact"] = "surrogate"
    """A round's time in the bound: the paper's `sum q_i t_i`, or the expected time of the slowest draw."""
    guard: bool = True
    """Hold c and q to what is safe. Without it, the mean estimate of c is used as it is, or 0 if it is negative."""
    limits: Limits | None = None
    """A floor and a cap on q, and the most energy or money that a round may be expected to take."""
    online: bool = False
    """Keep estimating t_i and G_i, forget old values, and solve for q again, for fleets that change."""
    half_life: float = Field(1, gt=0)
    """Online, a measurement's weight halves while the server hears this many replies for each client of the fleet."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.c is not None and self.pilot == "charged":
            raise InputError("a given `c` skips the pilots: leave one of the two out", ("pilot",))
        for key in ("pilot_rounds", "losses"):
            if getattr(self, key) and self.pilots == "none":
                raise InputError("there are no pilots with `c`, `pilot: none` or, by default, `online`", (key,))
        if self.online and self.times == "oracle":
            raise InputError("the oracle knows only mean times, and the online form measures its own", ("times",))
        return self

    @property
    def pilots(self) -> str:
        """How the pilots are run, with the default resolved."""
        return "none" if self.c is not None else self.pilot or ("none" if self.online else "charged")

    def check_rounds(self, cohort: int | None) -> None:
        if cohort is None and self.pilots != "none":
            raise InputError(
                "the pilots of sampler adaptive need synchronous rounds: set `pilot: none`, `c` or `online`"
            )

    def check(self, setting: Setting) -> None:
        if self.limits:
            self.limits.check(setting)

    def init(self, fed: Federation) -> Knowledge:
        amounts = self.limits.amounts if self.limits else ()
        return replace(super().init(fed), amounts={name: Estimate.blank(fed.clients) for name in amounts})

    def patience(self, fed: Federation) -> int:
        return fed.clients if self.limits else super().patience(fed)

    def solve(self, memory: Knowledge, fed: Federation, count: int) -> Columns:
        held = fed.shares > 0
        if self.times == "oracle" and memory.example and not memory.times.weights.any():
            _ask_oracle(memory, fed, memory.example)
        norms, times, q = memory.norms.filled(), memory.times.filled(), np.zeros(fed.clients)
        amounts = {name: estimate.filled() for name, estimate in memory.amounts.items()}
        importance = (fed.shares * norms)[held]
        c = guard.usable_c(memory.c, importance, self.guard) if self.c is None else self.c
        per_job = {name: values[held] * memory.amounts[name].values.any() for name, values in amounts.items()}
        solver = self.limits.solver(per_job, count) if self.limits else optimal.solve
        q[held], guarded = self._best(solver, times[held], importance, c, count)
        if self.online:
            for estimate in (memory.norms, memory.times, *memory.amounts.values()):
                estimate.forget((memory.heard - memory.solved_at) / (self.half_life * held.sum()))
        jobs = {f"job_{name}": values for name, values in {"time": times, **amounts}.items()}
        return {"q": q, **jobs, "grad_norm": norms, "c": c, "c_estimate": memory.c, "guarded": guarded}

    def _best(
        self, solver: optimal.Solver, times: Floats, importance: Floats, c: float, draws: int
    ) -> tuple[Floats, bool]:
        """q, and whether the guard put it in the place of P3's solution."""
        most = guard.most_variance(importance) if self.guard else np.inf
        if self.objective == "surrogate":
            q = solver(times, importance, c, np.inf)
            if not self.guard or guard.is_safe(q, times, importance, c, draws):
                return q, False
        return optimal.solve_for_slowest(times, importance, c, draws, most, solver), self.objective == "surrogate"

    def observe(self, memory: Knowledge, reply: Reply) -> None:
        if self._listens(memory, memory.norms, reply):
            (memory.norms.average if self.online else memory.norms.keep_largest)(reply.client, reply.grad_norm)
            memory.example = memory.example or reply
            if self.times == "measured":
                memory.times.average(reply.client, reply.duration)
                for name, estimate in memory.amounts.items():
                    estimate.average(reply.client, getattr(reply.job, name))

    def missed(self, memory: Knowledge, reply: Reply) -> None:
        """The wait for a late job is only a lower bound on its time, so it can only raise the estimate."""
        longer = reply.outcome == "late" and reply.duration > memory.times.values[reply.client]
        if longer and self.times == "measured" and self._listens(memory, memory.times, reply):
            memory.times.average(reply.client, reply.duration)

    def _listens(self, memory: Knowledge, estimate: Estimate, reply: Reply) -> bool:
        """Count a job, and say whether it is to change the estimates."""
        listens = self.online or memory.piloting or bool(estimate.weights[reply.client] < MEASUREMENTS)
        memory.heard, memory.changed = memory.heard + 1, memory.changed or listens
        return listens


def _ask_oracle(memory: Knowledge, fed: Federation, example: Reply) -> None:
    """Fill in each client's true mean time, energy and money for a job like this one."""
    sizes = job_sizes(fed, example)

    def told(name: str) -> Estimate:
        values = getattr(fed.oracle, f"nominal_{name}")(*sizes)
        return Estimate(np.minimum(values, NEVER), np.ones(fed.clients))

    memory.times, memory.amounts = told("times"), {name: told(name) for name in memory.amounts}
