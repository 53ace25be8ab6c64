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
            if "algorithm" not in options:
                options["algorithm"] = _implied_algorithm(name, defaults)
            algorithm = _algorithm_class(options["algorithm"])
        accepted |= algorithm.model_fields.keys()
        own = dict(options)
        for key, value in defaults.items():
            if key not in own and key in algorithm.model_fields and algorithm.inherits(key, own, defaults):
                options[key] = value
        if "tune" not in own and isinstance(grid := defaults.get("tune"), Mapping):
            options["tune"] = {
                key: values
                for key, values in grid.items()
                if key.partition(".")[0] in algorithm.model_fields and not _is_set(own, key)
            }
        with origin.located("methods", name):
            for key in own["tune"] if isinstance(own.get("tune"), Mapping) else ():
                if options.places.get(key, "").startswith(("--set", "set ")):
                    raise InputError("this key is tuned, so setting it has no effect: change its `tune` grid", (key,))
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


def _implied_algorithm(name: str, defaults: Mapping[str, Any]) -> Any:
    named = name.lower() if name.lower() in Algorithm.names() else None
    kind = defaults.get("algorithm", named or "fedavg")
    if named and named != str(kind).lower():
        raise InputError(f"this method is named after one algorithm, and `defaults` gives it {kind}: set `algorithm`")
    return kind


def _is_set(options: Any, dotted: str) -> bool:
    for part in dotted.split("."):
        if not isinstance(options, Mapping) or part not in options:
            return False
        options = options[part]
    return True


def _algorithm_class(kind: Any) -> type[Algorithm]:
    try:
        found = Algorithm.find(kind)
    except ValueError as error:
        raise InputError(str(error), ("algorithm",)) from None
    if not (isinstance(found, type) and issubclass(found, Algorithm)):
        raise InputError("should be the name of an algorithm, or a subclass of fedsim_des.Algorithm", ("algorithm",))
    return found
