"""What a run of the test bed is, and the tables in which measured runs are kept."""

import json
from dataclasses import asdict, dataclass, fields
from pathlib import Path

MEASUREMENTS = Path(__file__).with_name("measurements")


@dataclass(frozen=True)
class Setting:
    """Rates are goodput in Mbit/s, `latency` is one way in ms, and other times are in seconds."""

    name: str
    # An entry for each client. A job computes for `overhead + steps * step`.
    down: list[float]
    up: list[float]
    latency: list[float]
    overhead: list[float]
    step: list[float]
    # The rounds go through these in turn.
    payload: list[int]
    steps: list[int]
    rounds: int
    congestion: str = "cubic"
    connection: str = "kept"
    """With `new`, the sender opens a connection for each transfer."""
    loss: float = 0
    egress: float = 0
    ingress: float = 0
    period: float = 0
    factor: float = 1
    """Multiplies the clients' rates in the second half of each `period`."""
    cell_size: int = 0
    cells: list[list[float]] | None = None
    """For each cell of `cell_size` clients: its egress and ingress, and its backhaul's two rates and latency."""
    deadline: float | None = None
    buffer: int | None = None
    """Makes it FedBuff, with every client at work."""
    draws: list[list[tuple[int, float]]] | None = None
    """Each round's clients and their weights. Without it, all take part and the server takes their mean."""
    target: tuple[float, int] | None = None
    """A training loss, and the round in which the simulated run that made the draws reached it."""

    @property
    def clients(self) -> int:
        return len(self.down)

    def round_time(self) -> float:
        """A rough guess, to plan with."""
        size, steps = 8e-6 * sum(self.payload) / len(self.payload), sum(self.steps) / len(self.steps)
        # A lossy path carries about what Reno would.
        lossy = 7 / (max(self.latency) * self.loss**0.5) if self.loss and self.congestion == "cubic" else 1e9
        shares = [min((rate or 1e9) / self.clients, lossy) for rate in (self.egress, self.ingress)]
        for way in (0, 1):
            for cell in self.cells or ():
                shares[way] = min(shares[way], min(cell[way], cell[2 + way]) / self.cell_size)
        backhaul = max((cell[4] for cell in self.cells or ()), default=0)
        slowdown, waits = 2 / (1 + self.factor), 4 + 2 * min(size, 8)
        jobs = [
            slowdown * size * (1 / min(down, shares[0]) + 1 / min(up, shares[1]))
            + waits * (ms + backhaul) / 1e3
            + fixed
            + steps * s
            for down, up, ms, fixed, s in zip(self.down, self.up, self.latency, self.overhead, self.step, strict=True)
        ]
        if self.buffer:
            return self.buffer / sum(1 / job for job in jobs)
        if self.draws:
            return sum(max(jobs[client] for client, _ in draw) for draw in self.draws) / len(self.draws)
        return min(max(jobs), self.deadline or 1e9)


@dataclass(frozen=True)
class Measured:
    setting: Setting
    ends: list[float]
    """When each round ended."""
    lateness: dict[str, float]
    """The forwarder's, over its packets, and the hosts': `overrun_s` is how much longer compute made the run."""
    losses: list[float] | None = None
    """The training loss after each round."""

    @property
    def disturbed(self) -> bool:
        """Whether the test bed itself fell behind. No prediction has a say in this."""
        late = self.lateness
        return (
            late["late"] > 0.02 * late["packets"] or late["mean_ms"] > 0.5 or late["overrun_s"] > 0.01 * self.ends[-1]
        )

    def line(self) -> str:
        defaults = {field.name: field.default for field in fields(Setting)}
        given = {key: value for key, value in asdict(self.setting).items() if value != defaults[key]}
        found = {key: value for key, value in asdict(self).items() if value is not None}
        return json.dumps(found | {"setting": given}, separators=(",", ":")) + "\n"

    @classmethod
    def of(cls, line: str) -> "Measured":
        row = json.loads(line)
        return cls(**row | {"setting": Setting(**row["setting"])})


def read(table: Path) -> list[Measured]:
    return [Measured.of(line) for line in table.read_text().splitlines()] if table.exists() else []
