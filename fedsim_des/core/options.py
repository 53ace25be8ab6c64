"""Frozen, validated options: each class is both a Python object and its part of the YAML schema."""

from collections.abc import Callable, Mapping
from inspect import unwrap
from pathlib import Path
from typing import Annotated, Any, ClassVar, Self

import numpy as np
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.misplaced import rightful_place
from fedsim_des.core.units import Quantity
from fedsim_des.core.usercode import load_attribute, locate, reference_to

_FIELDS_AND_STATE = (
    "Declare options as class fields, such as `k: int = 2`, with no `__init__`, and keep state in what `init` returns"
)

EXTRA_KINDS = {"algorithm": {"flower": "fedsim_des.flower.method:Flower"}}
"""By family, the kinds that belong to an extra. They are loaded only when named, and are not among its `kinds`."""


class Options(BaseModel):
    """A mapping in a scenario. The docstring under each field is its entry in the key reference."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        use_attribute_docstrings=True,
        arbitrary_types_allowed=True,
        validate_default=True,
        defer_build=True,
    )

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise ValueError(f"{type(self).__name__} cannot set self.{name}, as all runs share it. {_FIELDS_AND_STATE}")
        super().__setattr__(name, value)

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls, value: Any, handler: Callable[[Any], Self]) -> Self:
        return cls._from_value(value, handler)

    @classmethod
    def _from_value(cls, value: Any, handler: Callable[[Any], Self]) -> Self:
        # An `__init__` that hands on to its parent's does no harm.
        if cls.__init__ is not BaseModel.__init__ and "__init__" not in unwrap(cls.__init__).__code__.co_names:
            raise InputError(f"{cls.__name__} has an `__init__` of its own. {_FIELDS_AND_STATE}")
        if isinstance(value, Mapping):
            for key, item in value.items():
                if key not in cls.model_fields:
                    raise InputError(unknown(cls._key_label(), key, cls.model_fields), (key,))
                if isinstance(item, bool) and not _takes_bool(cls.model_fields[key].annotation):
                    raise InputError("this key does not take true or false", (key,))
        return handler(value)

    @classmethod
    def _key_label(cls) -> str:
        return "key"


def _takes_bool(annotation: Any) -> bool:
    return annotation in (bool, Any) or any(map(_takes_bool, getattr(annotation, "__args__", ())))


class Component(Options):
    """Options chosen by name: a bare `name`, or a mapping with `kind` and that kind's options.

    `class Sampler(Component, family="sampler")` starts a family, and `class Uniform(Sampler, kind="uniform")` joins
    it. A field annotated `Sampler` then takes any member, an instance, or `file.py:Name` for the user's own.
    """

    families: ClassVar[dict[str, type["Component"]]] = {}
    family: ClassVar[str]
    kinds: ClassVar[dict[str, Any]]
    kind: ClassVar[str | None] = None
    kind_key: ClassVar[str] = "kind"

    def __init_subclass__(cls, family: str | None = None, kind: str | None = None, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        cls.kind = kind
        if family:
            cls.family, cls.kinds = family, {}
            Component.families[family] = cls
        if kind and kind not in EXTRA_KINDS.get(cls.family, ()):
            cls.kinds[kind] = cls

    @classmethod
    def names(cls) -> list[str]:
        """Every kind that `find` knows."""
        return [*cls.kinds, *EXTRA_KINDS.get(cls.family, ())]

    @classmethod
    def expand(cls, value: Any) -> Any:
        """Turn a family's shorthand, such as a bare number, into a mapping with `kind`."""
        return value

    @classmethod
    def adopt(cls, code: Any, options: dict[str, Any]) -> Self:
        """Wrap user code that is not a member of the family, such as a plain function, with its options."""
        raise ValueError(f"{reference_to(code)} is not a subclass of {cls.__name__}")

    @classmethod
    def find(cls, kind: Any) -> Any:
        """The class, or the user's code, that a kind names."""
        if not isinstance(kind, str):
            return kind
        if ":" in (kind := EXTRA_KINDS.get(cls.family, {}).get(kind.lower(), kind)):
            return load_attribute(kind)
        if kind.lower() not in cls.kinds:
            advice = rightful_place(kind.lower(), {name: family.kinds for name, family in cls.families.items()})
            raise ValueError(unknown(cls.family, kind, cls.names(), advice))
        return cls.kinds[kind.lower()]

    @classmethod
    def _from_value(cls, value: Any, handler: Callable[[Any], Self]) -> Self:
        if cls is not Component.families[cls.family] or isinstance(value, cls):
            return super()._from_value(value, handler)
        value = cls.expand(value)
        options = dict(value) if isinstance(value, Mapping) else {cls.kind_key: value}
        where = (cls.kind_key,) if isinstance(value, Mapping) else ()
        kind = options.pop(cls.kind_key, None)
        if kind is None or isinstance(kind, int | float | list | dict):
            raise ValueError(f"needs a '{cls.kind_key}', the name of a {cls.family}: {', '.join(sorted(cls.kinds))}")
        try:
            code = cls.find(kind)
            member = isinstance(code, type) and issubclass(code, cls)
            return code.model_validate(options) if member else cls.adopt(code, options)
        except (ValidationError, InputError):
            raise
        except ValueError as error:
            raise InputError(str(error), where) from error

    @classmethod
    def _key_label(cls) -> str:
        return f"option of {cls.family} {cls.kind or cls.__name__}:"

    def __plain__(self) -> Any:
        """This component as a scenario would write it."""
        kind, options = self.kind or reference_to(type(self)), _plain_fields(self)
        return {self.kind_key: kind, **options} if options or self.kind_key != "kind" else kind


def is_name(value: Any) -> bool:
    """Whether a value is a component's bare name, or names the user's code, and so is no number or quantity."""
    return isinstance(value, str) and (value.isidentifier() or ":" in value)


def plain(value: Any) -> Any:
    """Options as the plain data that validates to them again. A class can override this with `__plain__`."""
    if hasattr(type(value), "__plain__"):
        return value.__plain__()
    match value:
        case Options():
            return _plain_fields(value)
        case Quantity():
            return value.written
        case Mapping():
            return {plain(key): plain(item) for key, item in value.items()}
        case list() | tuple():
            return [plain(item) for item in value]
        case np.ndarray() | np.generic():
            return value.tolist()
        case str() | Path():
            return str(value)
        case None | int() | float():
            return value
    return reference_to(value)


def own_components(options: Options) -> list[Options]:
    """These options and those inside them, as far as their class is the user's."""
    inner = [found for _, item in options if isinstance(item, Options) for found in own_components(item)]
    return inner if type(options).__module__.startswith("fedsim_des.") else [options, *inner]


def _plain_fields(options: Options) -> dict[str, Any]:
    fields = type(options).model_fields
    return {key: plain(value) for key, value in options if value is not None or fields[key].default is not None}


def _located(value: Any) -> Any:
    return locate(value) if isinstance(value, str | Path) else value


def _existing(value: Any) -> Any:
    path = _located(value)
    if isinstance(path, Path) and not path.exists():
        raise ValueError(f"no such file or folder: {path}")
    return path


UserPath = Annotated[Path, BeforeValidator(_located)]
"""A path or glob, made absolute."""
ExistingPath = Annotated[Path, BeforeValidator(_existing)]
UserCode = Annotated[Any, BeforeValidator(lambda value: load_attribute(value) if isinstance(value, str) else value)]
"""A Python object, or `file.py:name` for one."""
MOST_STEPS = 10**6
Count = Annotated[int, Field(ge=1, le=10**9)]
Steps = Annotated[int, Field(ge=1, le=MOST_STEPS)]
"""A count of things that are done one after another within a round, where no budget can stop them."""
Probability = Annotated[float, Field(ge=0, le=1)]
