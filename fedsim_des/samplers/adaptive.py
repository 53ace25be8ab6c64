"""The samplers of Luo et al. (INFOCOM 2022). Their mathematics is in `optimal`, and the pilots in `algorithms`."""

from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Descend
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply, Selection
from fedsim_des.samplers import optimal
from fedsim_des.samplers.draws import Distribution, Floats
from fedsim_des.samplers.estimates import Estimate
from fedsim_des.samplers.guard import guarded, usable_c
from fedsim_des.samplers.sampler import Sampler

MEASUREMENTS = 3
"""Outside the pilots and the online form, only a client's first so many jobs count, so q comes to rest."""
RECORD_GROWTH, RECORDED_CLIENTS = 1.2, 10_000
"""The `sampling` table takes a new q when the rounds have grown by this factor, for at most so many clients."""


@dataclass
class Knowledge:
    """What the server has learnt, and the q that it draws from."""

    norms: Estimate
    times: Estimate
    distribution: Distribution | None = None
    piloting: bool = False
    """While this holds, `distribution` is a pilot's."""
    c: float = np.nan
    """The pilots' estimate, if they gave one."""
    example: Reply | None = None
    """The first job, from which the oracle learns what a job's size is."""
    heard: int = 0
    solved_at: int = 0
    """The jobs learnt from, in all and when q was last solved."""
    unrecorded: dict[str, Floats | float] = field(default_factory=dict)
    record_from: float = 0


class Statistical(Sampler, kind="statistical"):
    """Draws clients in proportion to `p_i G_i`: their data share times the largest gradient norm they have reported.

    A client that has not reported yet gets the mean of the others' norms.
    """

    needs = ("grad_norm",)
    default_aggregation = "unbiased"

    replacement: bool = True
    """Draw independently. Otherwise, systematic sampling gives distinct clients with known inclusion probabilities."""

    def init(self, fed: Federation) -> Knowledge:
        return Knowledge(Estimate.blank(fed.clients), Estimate.blank(fed.clients))

    def select(self, memory: Knowledge, fed: Federation, count: int) -> Selection:
        # Solving takes time in proportion to the fleet, so a large fleet waits for more news.
        due = memory.heard - memory.solved_at > min(memory.solved_at, fed.clients // 20)
        if memory.distribution is None or (due and not memory.piloting):
            memory.unrecorded = self.solve(memory, fed, count)
            memory.distribution = Distribution.of(fed, np.asarray(memory.unrecorded["q"]))
            memory.solved_at = memory.heard
        if memory.unrecorded and fed.round >= memory.record_from:
            kept = np.flatnonzero(fed.shares)
            kept = kept[:: -(-len(kept) // RECORDED_CLIENTS)]
            columns = {name: np.broadcast_to(value, fed.clients)[kept] for name, value in memory.unrecorded.items()}
            fed.record("sampling", client=kept, share=fed.shares[kept], **columns)
            memory.unrecorded, memory.record_from = {}, RECORD_GROWTH * fed.round + 1
        return memory.distribution.draw(fed, count, self.replacement)

    def solve(self, memory: Knowledge, fed: Federation, count: int) -> dict[str, Floats | float]:
        """q, and what it came from, as columns of the `sampling` table."""
        norms = memory.norms.filled()
        q = optimal.closed_form(fed.shares * norms)
        return {"q": q, "job_time": memory.times.filled(), "grad_norm": norms, "c": np.nan, "c_estimate": np.nan}

    def observe(self, memory: Knowledge, reply: Reply) -> None:
        memory.norms.keep_largest(reply.client, reply.grad_norm)
        memory.times.average(reply.client, reply.duration)
        memory.heard += 1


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

    def solve(self, memory: Knowledge, fed: Federation, count: int) -> dict[str, Floats | float]:
        if self.times == "oracle" and memory.example:
            memory.times = Estimate(fed.oracle.nominal_times(*_job_sizes(fed, memory.example)), np.ones(fed.clients))
        held, norms, times = fed.shares > 0, memory.norms.filled(), memory.times.filled()
        importance, q = (fed.shares * norms)[held], np.zeros(fed.clients)
        c = usable_c(memory.c, importance, self.guard) if self.c is None else self.c
        if self.objective == "exact":
            q[held] = optimal.solve_for_slowest(times[held], importance, c, count)
        else:
            q[held] = optimal.solve(times[held], importance, c)
        if self.guard:
            q[held] = guarded(q[held], times[held], importance, c, count)
        if self.online:
            for estimate in (memory.norms, memory.times):
                estimate.forget((memory.heard - memory.solved_at) / (self.half_life * held.sum()))
        return {"q": q, "job_time": times, "grad_norm": norms, "c": c, "c_estimate": memory.c}

    def observe(self, memory: Knowledge, reply: Reply) -> None:
        if self._listens(memory, memory.norms, reply):
            (memory.norms.average if self.online else memory.norms.keep_largest)(reply.client, reply.grad_norm)
            self._time(memory, reply, reply.duration)

    def missed(self, memory: Knowledge, reply: Reply) -> None:
        """The wait for a job that never came is only a lower bound on its time, so it can only raise the estimate."""
        if self._listens(memory, memory.times, reply) and reply.duration >= memory.times.of(reply.client):
            self._time(memory, reply, reply.duration)

    def _listens(self, memory: Knowledge, estimate: Estimate, reply: Reply) -> bool:
        return self.online or memory.piloting or estimate.weights[reply.client] < MEASUREMENTS

    def _time(self, memory: Knowledge, reply: Reply, seconds: float) -> None:
        memory.heard += 1
        if self.times == "measured":
            memory.times.average(reply.client, seconds)
        memory.example = memory.example or reply


def _job_sizes(fed: Federation, example: Reply) -> tuple:
    """The arguments of `Fleet.nominal_times` for a job like this one on each client."""
    work, job = example.work, example.job
    assert isinstance(work, Descend)
    rows, position = np.unique(np.maximum(fed.samples, 1), return_inverse=True)
    steps = np.full(len(rows), work.steps)
    if work.epochs:
        batches = -(-rows // (work.batch_size or rows))
        steps = batches * (work.steps // batches[position[job.client]])
    passes = np.array([replace(work, steps=count).passes(size) for count, size in zip(steps, rows, strict=True)])
    return *passes[position].T, job.size_down, job.size_up, fed.setting.payload
