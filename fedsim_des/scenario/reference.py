"""The JSON Schema of a scenario file, for editors and for the key reference."""

from typing import Any

from pydantic.json_schema import GenerateJsonSchema, models_json_schema

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.core.options import Component
from fedsim_des.scenario.schema import Scenario

_USER_CODE = {"type": "string", "pattern": ":", "description": "Your own code, as file.py:Name or module:Name."}


class _Generator(GenerateJsonSchema):
    ignored_warning_kinds = {"skipped-choice", "non-serializable-default"}  # noqa: RUF012

    def handle_invalid_for_json_schema(self, schema: Any, error_info: str) -> dict[str, Any]:
        return {}


def families() -> dict[str, type[Component]]:
    """Each family of components, by name."""
    return dict(sorted(Component.families.items()))


def kinds(family: type[Component]) -> dict[str, Any]:
    """A family's kinds, with those of the extras."""
    return {name: family.find(name) for name in family.names()}


def json_schema() -> dict[str, Any]:
    members = [member for family in families().values() for member in (family, *kinds(family).values())]
    models = dict.fromkeys((Scenario, *members))
    references, schema = models_json_schema([(model, "validation") for model in models], schema_generator=_Generator)
    definitions = schema["$defs"]

    def name(model: Any) -> str:
        return references[model, "validation"]["$ref"].rpartition("/")[2]

    for family in families().values():
        key = family.kind_key
        for kind, member in kinds(family).items():
            definition = definitions[name(member)]
            definition["properties"] = {key: {"const": kind}, **definition.get("properties", {})}
            if family is Algorithm:
                definition["properties"]["tune"] = {"type": "object", "additionalProperties": {"type": "array"}}
        choices = [
            {"enum": family.names()},
            *(references[member, "validation"] for member in kinds(family).values()),
        ]
        choices += [_USER_CODE, {"type": "object", "properties": {key: _USER_CODE}, "required": [key]}]
        if family.expand.__func__ is not Component.expand.__func__:  # type: ignore[attr-defined]
            choices.append({"type": ["number", "string", "array"]})
        definitions[name(family)] = {"description": definitions[name(family)].get("description", ""), "anyOf": choices}
    # Any key, a component's kind included, may come from `defaults` or from the scenario that this one extends.
    for definition in definitions.values():
        definition.pop("required", None)
    scenario = definitions.pop(name(Scenario))
    method = {"anyOf": [references[Algorithm, "validation"], {"type": "null"}]}
    scenario["properties"]["methods"]["additionalProperties"] = method
    scenario["properties"]["extends"] = {
        "type": "string",
        "description": "Another scenario that this one is laid over.",
    }
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **scenario, "$defs": definitions}
