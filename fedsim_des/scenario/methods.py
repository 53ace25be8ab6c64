"""From `methods` and `defaults` to algorithms."""

from collections.abc import Mapping
from typing import Any

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.core.errors import InputError, unknown
from fedsim_des.scenario.document import Map
from fedsim_des.scenario.editing import as_map
from fedsim_des.scenario.messages import Origin
from fedsim_des.scenario.schema import Scenario


def method_options(scenario: Scenario, origin: Origin) -> dict[str, Map]:
    """Each method's options as written, with the defaults that it takes and with its `tune` grid."""
    defaults, accepted, methods = scenario.defaults, {"algorithm", "tune"}, {}
    for name, written in scenario.methods.items():
        with origin.located("methods", name):
            if not name.strip():
                raise InputError("a method needs a name")
            options = _own_options(written)
            algorithm = _algorithm_class(options.setdefault("algorithm", defaults.get("algorithm", "fedavg")))
        accepted |= algorithm.model_fields.keys()
        own = dict(options)
        for key, value in defaults.items():
            if key not in own and key in algorithm.model_fields and algorithm.inherits(key, own, defaults):
                options[key] = value
        if "tune" not in own and isinstance(grid := defaults.get("tune"), Mapping):
            options["tune"] = {key: grid[key] for key in grid if key.partition(".")[0] in algorithm.model_fields}
        methods[name] = options
    tuned = defaults.get("tune", {})
    with origin.located("defaults"):
        if not isinstance(tuned, Mapping):
            raise InputError("should map options to lists of values", ("tune",))
        for path in [*((key,) for key in defaults), *(("tune", key) for key in tuned)]:
            if (option := path[-1].partition(".")[0]) not in accepted:
                raise InputError("no method takes this: " + unknown("option", option, accepted), path)
    return methods


def build_method(options: Mapping[str, Any]) -> Algorithm:
    return Algorithm.model_validate({key: value for key, value in options.items() if key != "tune"})


def _own_options(written: Any) -> Map:
    options = as_map(written, "algorithm")
    if not options and not (written is None or isinstance(written, Mapping)):
        raise InputError("a method is an algorithm's name, or a mapping of options such as `{sampler: uniform}`")
    return options


def _algorithm_class(kind: Any) -> type[Algorithm]:
    try:
        found = Algorithm.find(kind)
    except ValueError as error:
        raise InputError(str(error), ("algorithm",)) from None
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise InputError("should be the name of an algorithm, or a subclass of fedsim_des.Algorithm", ("algorithm",))
    return found
