"""The top-level keys of a scenario."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ConfigDict, Field

from fedsim_des.core.errors import unknown
from fedsim_des.core.options import Options
from fedsim_des.core.target import Target
from fedsim_des.core.units import Positive, Quantity, Size, parse_quantity
from fedsim_des.federation.budget import Costs, Stop
from fedsim_des.problems.problem import Problem
from fedsim_des.world.fleet import FleetSpec, Server
from fedsim_des.world.groups import MAX_CLIENTS

MAX_SEEDS = 100_000
Seed = Annotated[int, Field(ge=0, lt=2**63)]


def _seed_list(seeds: Any) -> Any:
    if isinstance(seeds, str | float):
        raise ValueError("should be a count of seeds, in plain digits without quotes, or a list of them")
    if isinstance(seeds, int) and not 1 <= seeds <= MAX_SEEDS:
        raise ValueError(f"a count of seeds is from 1 to {MAX_SEEDS:,}; write [{seeds}] for that one seed")
    return range(seeds) if isinstance(seeds, int) else seeds


def _distinct(seeds: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(seeds)) < len(seeds):
        raise ValueError("a seed is repeated")
    return seeds


SeedList = Annotated[tuple[Seed, ...], Field(min_length=1, max_length=MAX_SEEDS), AfterValidator(_distinct)]
Seeds = Annotated[SeedList, BeforeValidator(_seed_list, json_schema_input_type=int | list[int])]


_INTERVAL_UNITS = {"rounds": "round", "time": "s", "cost": "cost"}


def _interval(value: Any) -> Quantity:
    if isinstance(value, Mapping) and len(value) == 1:
        ((name, amount),) = value.items()
        if name not in _INTERVAL_UNITS:
            raise ValueError(unknown("key", name, _INTERVAL_UNITS))
        value = amount if name == "time" and isinstance(amount, str) else f"{amount} {_INTERVAL_UNITS[name]}"
    interval = parse_quantity(value, "round", "s", "cost", bare="round")
    if interval <= 0 or (interval.unit == "round" and not interval.is_integer()):
        raise ValueError("must be above zero, and whole if it counts rounds")
    return interval


class Evaluate(Options):
    """When the server's model is scored, and on what. It takes no simulated time and changes no training."""

    every: Annotated[Any, BeforeValidator(lambda value: None if value is None else _interval(value))] = None
    """Rounds (`10`), a duration (`30s`) or a cost (`50 cost`). By default, whenever one of them has grown by 5%.
    It only sets the rows of `metrics`: the target is checked at every round."""
    metrics: Annotated[tuple[str, ...], BeforeValidator(lambda v: (v,) if isinstance(v, str) else v)] | None = None
    """By default `train_loss` and the test metrics. The target's metric is always added."""
    clients: Literal["last", "always", "never"] = "last"
    """At which of those rows each client that has test rows gets one in `client_metrics`."""


class Tune(Options):
    """How each method's `tune` grid is searched before the study runs."""

    trials: Annotated[int, Field(ge=1, le=10_000)] | None = None
    """Settings tried for each method; a larger grid is sampled evenly. By default, the size of the largest grid."""
    criterion: str | None = None
    """A total to target, such as `cost_to_target`, or a metric's final value. It is never a test metric.
    By default `time_to_target`, or the final `train_loss` if there is no target."""
    seeds: Annotated[int, Field(ge=1, le=MAX_SEEDS)] | SeedList = 3
    """The tuning seeds, which must not be among the reported ones: a list, or a count of seeds from 1,000,000 up."""


class Scenario(Options):
    """A study: some methods, each run on some seeds, on one problem and one fleet."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    name: str = Field("study", min_length=1, max_length=200)
    """The title of the report, and the default name of the result folder. By default, the file's name."""
    description: str = ""
    """A line for `list` and for your readers."""
    clients: Annotated[int, Field(ge=1, le=MAX_CLIENTS)] | None = None
    """The size of the fleet. It can be left out if the data names its clients, or every group has a `count`."""
    seeds: Seeds = (0,)
    """A count, which means 0, 1, and so on, or a list."""
    instance: Literal["per_seed"] | Seed = "per_seed"
    """With `per_seed`, each seed redraws the data, the partition and the fleet. A number fixes them at that seed's."""
    problem: Problem | None = None
    """The data and the model. A Flower app brings its own, and a timing-only run can do with a `payload`."""
    fleet: FleetSpec = Field(default={})  # type: ignore[arg-type]
    """The clients' devices and links: one group, or a list of groups."""
    payload: Annotated[Size, Positive] | None = None
    """The size of one model-sized vector on the wire; by default, the model's own bytes."""
    server: Server = Field(default={})  # type: ignore[assignment]
    """The server's links and delays."""
    costs: Costs | None = None
    """The price of a contact. Without this block each costs 1 and can reach any number of clients."""
    defaults: dict[str, Any] = Field(default={})
    """Options that go to each method that accepts them and does not set them itself."""
    methods: dict[str, Any] = Field(min_length=1)
    """Each method's name, with its `algorithm`, that algorithm's options, and a `tune` grid. Left out, the algorithm
    is the one in `defaults`, or the one that the method is named after, or `fedavg`."""
    stop: Stop = Field(default={})  # type: ignore[assignment]
    """When a run ends."""
    target: Target | None = None
    """What the methods race to."""
    evaluate: Evaluate = Field(default={})  # type: ignore[assignment]
    """When and what to measure."""
    sweep: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default={})
    """Dotted keys, each with a list of values. The study runs at every combination."""
    tune: Tune = Field(default={})  # type: ignore[assignment]
    """The search that all methods with a `tune` grid share."""

    @classmethod
    def _key_label(cls) -> str:
        return "top-level key"
