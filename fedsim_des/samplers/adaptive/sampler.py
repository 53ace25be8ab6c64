"""The sampler: its options, and how it solves for q from what it has learnt."""

from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.oracle import Amount
from fedsim_des.federation.records import Reply
from fedsim_des.federation.setting import Setting
from fedsim_des.samplers import optimal
from fedsim_des.samplers.adaptive import guard
from fedsim_des.samplers.adaptive.limits import Limits
from fedsim_des.samplers.adaptive.pilots import Piloted
from fedsim_des.samplers.draws import Floats
from fedsim_des.samplers.record import Estimate
from fedsim_des.samplers.statistical import Columns, Knowledge, Statistical

MEASUREMENTS = 3
"""Outside the pilots and the online form, only a client's first so many jobs count, so q comes to rest."""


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

    def around(self, method: Any) -> Any:
        return method if self.pilots == "none" else Piloted(method, self)

    @property
    def _limited(self) -> tuple[Amount, ...]:
        return tuple(self.limits.amounts) if self.limits else ()

    def patience(self, fed: Federation) -> int:
        return fed.clients if self.limits else super().patience(fed)

    def solve(self, memory: Knowledge, fed: Federation, count: int) -> Columns:
        held = fed.shares > 0
        if self.times == "oracle" and memory.example and not memory.record.seconds.weights.any():
            for amount in ("seconds", *self._limited):
                memory.record.ask_oracle(fed, amount, memory.example)
        norms, times, q = memory.record["grad_norm"].filled(), memory.record.seconds.filled(), np.zeros(fed.clients)
        amounts = {name: memory.record[name].filled() for name in self._limited}
        importance = (fed.shares * norms)[held]
        c = guard.usable_c(memory.c, importance, self.guard) if self.c is None else self.c
        per_job = {name: values[held] * memory.record[name].values.any() for name, values in amounts.items()}
        solver = self.limits.solver(per_job, count) if self.limits else optimal.solve
        q[held], guarded = self._best(solver, times[held], importance, c, count)
        if self.online:
            memory.record.forget((memory.heard - memory.solved_at) / (self.half_life * held.sum()))
        jobs = {"job_time": times} | {f"job_{name}": values for name, values in amounts.items()}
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
        norms = memory.record["grad_norm"]
        if self._listens(memory, norms, reply):
            (norms.average if self.online else norms.keep_largest)(reply.client, reply.grad_norm)
            memory.example = memory.example or reply
            if self.times == "measured":
                memory.record.seconds.average(reply.client, reply.duration)
                for name in self._limited:
                    memory.record[name].average(reply.client, getattr(reply, name))

    def missed(self, memory: Knowledge, reply: Reply) -> None:
        longer = reply.outcome == "late" and memory.record.outwaited(reply)
        if longer and self.times == "measured" and self._listens(memory, memory.record.seconds, reply):
            memory.record.seconds.average(reply.client, reply.duration)

    def _listens(self, memory: Knowledge, estimate: Estimate, reply: Reply) -> bool:
        """Count a job, and say whether it is to change the estimates."""
        listens = self.online or memory.piloting or bool(estimate.weights[reply.client] < MEASUREMENTS)
        memory.heard, memory.changed = memory.heard + 1, memory.changed or listens
        return listens
