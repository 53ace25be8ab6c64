"""Where a well-known name belongs, for when a scenario has it under another key."""

from collections.abc import Container, Mapping

_KEYS = {
    "algorithm": "a method's `algorithm`",
    "sampler": "a method's `sampler`",
    "server optimizer": "a method's `server_optimizer`",
    "estimator": "a method's `estimator`",
    "data": "`problem.data`",
    "model": "`problem.model`",
    "partition": "`problem.partition`",
}
_AS_FEDAVG = {
    "fedprox": "prox: 0.01",
    "fedadam": "server_optimizer: adam",
    "fedyogi": "server_optimizer: yogi",
    "fedavgm": "server_optimizer: momentum",
}


def rightful_place(name: str, kinds: Mapping[str, Container[str]]) -> str | None:
    """Advice on a name that is unknown where it stands. `kinds` has the names of each family of components."""
    if name in _AS_FEDAVG:
        return f"It is an option of fedavg: write `{{algorithm: fedavg, {_AS_FEDAVG[name]}}}`"
    keys = [key for family, key in _KEYS.items() if name in kinds.get(family, ())]
    return f"That name belongs in {' or '.join(keys)}" if keys else None
