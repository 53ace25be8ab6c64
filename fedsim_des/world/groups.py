"""The schema of a scenario's `fleet` and `server`."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, PlainValidator, TypeAdapter, model_validator

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.options import Options, Probability, plain
from fedsim_des.core.units import Duration, PositiveDuration, parse_quantity, quantity
from fedsim_des.world.attacks import Attack
from fedsim_des.world.availability import Availability
from fedsim_des.world.catalogue import Device
from fedsim_des.world.distributions import Distribution
from fedsim_des.world.levels import check_levels
from fedsim_des.world.profiles import Profile, check_factor
from fedsim_des.world.tcp import Transport
from fedsim_des.world.traces import Reader
from fedsim_des.world.values import FACTOR, Units, Value, Written, names_component, unit

MAX_CLIENTS = 10_000_000
DEFAULT_RATE = "10Mbit/s"
_LINK = Units(("s", "B/s"), "s")
_COMPUTE = Units(("s", "s/step", "s/sample", "FLOP/s"), "s")
_RATE = Units(("B/s",))
_WATTS = Units(("W",), "W")


def _as_profile(value: Any) -> Profile | None:
    """The profile that a value names, or None if it is numbers or a distribution."""
    if not names_component(value):
        return None
    if isinstance(value, Options):
        return value if isinstance(value, Profile) else None
    kind = value.get("kind") if isinstance(value, Mapping) else value
    if isinstance(kind, str) and ":" not in kind:
        if kind.lower() in Profile.kinds:
            measured = kind.lower() == "trace" and Distribution.expand(value) is not value
            return None if measured else Profile.model_validate(value)
        if kind.lower() not in Distribution.kinds and Distribution.expand(value) is value:
            message = unknown("distribution or profile", kind, [*Distribution.kinds, *Profile.kinds])
            raise InputError(f"{message}, or any name in scipy.stats", ("kind",) if isinstance(value, Mapping) else ())
        return None
    code = Profile.find(kind)
    return Profile.model_validate(value) if isinstance(code, type) and issubclass(code, Profile) else None


def _speed(value: Any) -> Value | Profile:
    profile = _as_profile(value)
    return FACTOR.parse(value) if profile is None else check_factor(profile)


def _link(value: Any) -> Value | Profile:
    profile = _as_profile(value)
    if profile is None:
        return _LINK.parse(value)
    if profile.base is None and not profile.dimension:
        fields, written = type(profile).model_fields, plain(profile)
        if "unit" in fields:
            raise ValueError("its values are plain factors: set 'unit', as in Mbit/s, or a 'base' for them to multiply")
        if not profile.level_fields or any(written[key] != plain(fields[key].default) for key in profile.level_fields):
            raise ValueError(
                "a link's profile needs a rate's unit, as in 20Mbit/s, or a 'base' for its factors to multiply"
            )
        return profile.model_copy(update={"base": _LINK.parse(DEFAULT_RATE)})
    check_levels(profile, *((("B/s",), None) if profile.dimension else (("",), "")))
    return profile.with_base_in(FACTOR if profile.dimension else _LINK)


def _compute(value: Any) -> Value | Profile | None:
    if (profile := _as_profile(value)) is None:
        return None if value is None else _COMPUTE.parse(value)
    if _unit(profile) != "FLOP/s":
        raise ValueError("only 'speed', 'download' and 'upload', and a 'compute' in FLOP/s, can follow a profile")
    check_levels(profile, *((("FLOP/s",), None) if profile.dimension else (("",), "")))
    return profile.with_base_in(FACTOR if profile.dimension else _COMPUTE)


def _unit(value: Value | Profile) -> str:
    if isinstance(value, Profile):
        return value.dimension or ("" if value.base is None else unit(value.base))
    return unit(value)


def _steady(units: Units) -> PlainValidator:
    def parse(value: Any) -> Value:
        if _as_profile(value) is not None:
            raise ValueError("only 'speed', 'download' and 'upload' can follow a profile")
        return units.parse(value)

    return PlainValidator(parse, json_schema_input_type=Written)


def _per_cell(value: Any) -> Any:
    """A cell stands where a group's other keys have a client."""
    return {**value, "per": "client"} if isinstance(value, Mapping) and value.get("per") == "cell" else value


def _capacity(value: Any) -> Value | Profile | None:
    if (value := _per_cell(value)) is None:
        return None
    parsed = _RATE.parse(value) if _as_profile(value) is None else _link(value)
    base = parsed.base if isinstance(parsed, Profile) else parsed
    if _unit(parsed) != "B/s" and not (isinstance(parsed, Profile) and base is None):
        raise ValueError("a shared link's capacity is a rate, such as 100Mbit/s")
    if parsed == 0:
        raise ValueError("must be greater than zero")
    _lasts(base)
    return parsed


def _lasts(value: Any) -> Any:
    if isinstance(value, Distribution) and value.per == "job":
        raise ValueError("jobs share this link, so it cannot be drawn for each job")
    return value


def _one_link(value: Any) -> Any:
    if isinstance(value.base if isinstance(value, Profile) else value, tuple):
        raise ValueError("the server has one such link, so this cannot be a list")
    return value


Capacity = Annotated[Any, PlainValidator(_capacity, json_schema_input_type=Written)]
Link = Annotated[Any, PlainValidator(_link, json_schema_input_type=Written)]
Watts = Annotated[Any, _steady(_WATTS), Field(validate_default=False)]
Delay = Annotated[Any, _steady(Units(("s",), "s"))]


def _reads_traces(*values: object) -> bool:
    return any(isinstance(value, Reader) or isinstance(getattr(value, "base", None), Reader) for value in values)


class Stragglers(Options):
    """Jobs whose compute is slow by chance."""

    probability: Probability = 0.1
    """The chance for each job."""
    slowdown: float = Field(5, ge=1)
    """The factor on such a job's compute time."""


class Dropout(Options):
    """Jobs that die by chance."""

    probability: Probability | None = None
    """The chance that a job dies, at a uniformly random fraction of its nominal work."""
    mean_time_to_failure: PositiveDuration | None = None
    """The mean of an exponential time from a job's start, at which it dies if it is still running."""

    @model_validator(mode="after")
    def _one_rule(self) -> Self:
        if (self.probability is None) == (self.mean_time_to_failure is None):
            raise ValueError("needs either 'probability' or 'mean_time_to_failure'")
        return self


class Power(Options):
    """A client's power in each phase of a job, and between jobs. What is left out is its `device`'s, or else 0."""

    compute: Watts = None
    """Watts while it computes, `overhead` included."""
    download: Watts = None
    """Watts while it downloads, latency and stalls included."""
    upload: Watts = None
    """Watts while it uploads, latency and stalls included."""
    idle: Watts = None
    """Watts while it is online without a job."""


class Price(Options):
    """What a client's work costs in money."""

    per_byte: Annotated[Any, _steady(Units(("1/B",), "1/B"))] = 0
    """For each byte moved down or up, as in `0.09/GB`."""
    per_second: Annotated[Any, _steady(Units(("1/s",), "1/s"))] = 0
    """For the time from a job's start to its end, as in `0.5/h`."""


class Backhaul(Options):
    """The link between a cell and the server. A value is a constant, a list with an entry per cell, or a draw."""

    download: Capacity = None
    """The capacity from the server to the cell: a rate or a profile; unlimited if left out."""
    upload: Capacity = None
    """The capacity from the cell to the server: a rate or a profile; unlimited if left out."""
    latency: Annotated[Delay, BeforeValidator(_per_cell), AfterValidator(_lasts)] = 0
    """The delay one way. It adds to that of each client."""


class Cell(Options):
    """Clients that share an access point or a base station. A list has an entry per cell."""

    clients: int | None = Field(None, ge=1, le=MAX_CLIENTS)
    """The clients in each cell, in order; the last may have fewer. By default the group is one cell."""
    ingress: Capacity = None
    """The capacity that a cell's uploads share: a rate or a profile; unlimited if left out."""
    egress: Capacity = None
    """The capacity that a cell's downloads share: a rate or a profile; unlimited if left out."""
    aggregation_time: Duration = 0
    """The time that each update at its edge server takes, under `hierarchical`."""
    backhaul: Backhaul = Backhaul()
    """Its link to the server."""

    def values(self) -> dict[tuple[str, ...], Value | Profile | None]:
        """Every value that is drawn for the cells, by the path of its key."""
        own: dict[tuple[str, ...], Any] = {("ingress",): self.ingress, ("egress",): self.egress}
        return own | {("backhaul", key): value for key, value in self.backhaul}

    @property
    def has_limit(self) -> bool:
        return any(
            each is not None for each in (self.ingress, self.egress, self.backhaul.download, self.backhaul.upload)
        )


class Group(Options):
    """Clients that are alike. A value is a constant, a list with an entry per client, or a distribution."""

    name: str | None = Field(None, coerce_numbers_to_str=True)
    """Its name in the `clients` table."""
    count: int | None = Field(None, ge=0, le=MAX_CLIENTS)
    """How many clients it has. One group may give neither this nor `share`, and takes the rest."""
    share: Probability | None = None
    """Its share of all clients."""
    device: Device | None = None
    """A name from the catalogue, or the rates that `profile` prints. It supplies `compute` and `power` if left out."""
    compute: Annotated[Any, PlainValidator(_compute, json_schema_input_type=Written)] = None
    """The compute time: `2s` a job, `20ms/step`, `3ms/sample`, or a rate of arithmetic such as `20GFLOP/s`."""
    overhead: Delay = 0
    """A fixed time in each job, whatever its steps and `speed`: start-up, loading, serialising."""
    download: Link = 0
    """A duration per model-sized vector (`1s`), a rate (`20Mbit/s`), or a profile."""
    upload: Link = 0
    """A duration per model-sized vector (`1s`), a rate (`20Mbit/s`), or a profile."""
    latency: Delay = 0
    """The delay one way, which is half the ping: the wait before each transfer's first byte."""
    transport: Transport = "tcp"  # type: ignore[assignment]
    """`tcp`, with slow start, or `ideal`, where a transfer has its link's whole rate at once."""
    cell: Cell | None = None
    """Cuts the group into cells, whose clients share an ingress, an egress and a backhaul."""
    speed: Annotated[Any, PlainValidator(_speed, json_schema_input_type=Written)] = 1
    """A factor on the compute rate, or a profile of one."""
    stragglers: Stragglers | None = None
    """Jobs whose compute is slow by chance."""
    dropout: Dropout | None = None
    """Jobs that die by chance."""
    availability: Availability | None = None
    """When its clients are online; always, if left out."""
    power: Power | None = None
    """Watts in each phase. If no group has it, nor the server, energy is missing."""
    price: Price | None = None
    """Money per byte and per second. If no group has it, money is missing."""
    attack: Attack | None = None
    """Makes its clients attackers, who train on wrong labels or forge what they send."""

    @model_validator(mode="after")
    def _one_size(self) -> Self:
        if self.count is not None and self.share is not None:
            raise InputError("a group takes 'count' or 'share', not both", ("share",))
        return self

    def values(self) -> dict[tuple[str, ...], Value | Profile]:
        """Every value that is drawn for its clients, by the path of its key."""
        own = {(key,): getattr(self, key) for key in ("compute", "download", "upload", "latency", "speed", "overhead")}
        if self.compute is None:  # A device's seconds count once.
            own["compute",] = parse_quantity(int(self.device is not None), "s", bare="s")
        blocks = {"power": self.watts, "price": self.price}
        return own | {(block, key): value for block, values in blocks.items() for key, value in values or ()}

    @property
    def watts(self) -> Power | None:
        """Its `power`, with a value for every phase."""
        measured = self.device.power if self.device else {}
        if self.power is None and not measured:
            return None
        given = {phase: value for phase, value in self.power or () if value is not None}
        return Power.model_validate(dict.fromkeys(Power.model_fields, 0) | measured).model_copy(update=given)

    @property
    def compute_unit(self) -> str:
        return "s" if self.compute is None else _unit(self.compute)

    @property
    def follows_model(self) -> bool:
        """Whether its compute time comes from the model's operations."""
        return self.device is not None if self.compute is None else self.compute_unit == "FLOP/s"

    @property
    def times_samples(self) -> bool:
        """Whether a job's compute time depends on how many samples it reads."""
        return self.follows_model or self.compute_unit == "s/sample"

    def reads_traces(self) -> bool:
        shared = self.cell.values().values() if self.cell else ()
        return _reads_traces(self.availability, *self.values().values(), *shared)

    def is_rate(self, key: str) -> bool:
        """Whether `compute`, `download` or `upload` is an amount a second, and not a duration."""
        value = getattr(self, key)
        if isinstance(value, Profile) and value.base is None:
            return True
        return value is not None and _unit(value) in ("B/s", "FLOP/s")


class Alone(tuple[Group]):
    """A fleet that was written as one mapping, not as a list."""

    def __plain__(self) -> Any:
        return plain(self[0])


def _groups(value: Any) -> tuple[Group, ...]:
    if isinstance(value, Alone):
        return value
    if isinstance(value, Mapping | Group):
        return Alone([Group.model_validate(value)])
    if not isinstance(value, list | tuple) or not value:
        raise ValueError("expected one group's keys, or a list of groups")
    groups = TypeAdapter(tuple[Group, ...]).validate_python(value)
    if sum(group.count or 0 for group in groups) > MAX_CLIENTS:
        raise ValueError(f"the groups' counts come to more than the limit of {MAX_CLIENTS:,} clients")
    return groups


FleetSpec = Annotated[tuple[Group, ...], PlainValidator(_groups, json_schema_input_type=Group | list[Group])]
"""The type of a scenario's `fleet`: one group, or a list of groups that take client ids in order."""


class Server(Options):
    """The server's own limits and delays."""

    ingress: Annotated[Capacity, AfterValidator(_one_link)] = None
    """The capacity that all uploads share, max-min fairly: a rate or a profile; unlimited if left out."""
    egress: Annotated[Capacity, AfterValidator(_one_link)] = None
    """The capacity that all downloads share, max-min fairly: a rate or a profile; unlimited if left out."""
    aggregation_time: Duration = 0
    """The time that each update of the model takes."""
    detect_after: Duration = 0
    """The delay before the server learns that a job has died."""
    power: Annotated[float, quantity("W", bare="W")] | None = None
    """The watts that it draws for the whole run."""

    def reads_traces(self) -> bool:
        return _reads_traces(self.ingress, self.egress)
