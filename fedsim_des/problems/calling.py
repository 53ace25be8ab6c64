"""Hooks by which every module takes one tensor and gives one. They leave the names in its `state_dict` as they are."""

import inspect
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fedsim_des.problems.fields import Fields, unpacked
from fedsim_des.problems.outputs import scores_in

if TYPE_CHECKING:
    from torch import nn


def take_fields(module: "nn.Module", fields: Fields) -> None:
    """Have the module get a dict's values as keyword arguments; or the dict, if its one argument has another name."""
    parameters = inspect.signature(module.forward).parameters.values()
    named = {each.name for each in parameters if each.kind in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY)}
    names, others = {field.name for field in fields}, any(each.kind is each.VAR_KEYWORD for each in parameters)
    by_keyword = bool(names & named) or (others and (len(fields) > 1 or not named))
    if by_keyword or len(fields) > 1:
        module.register_forward_pre_hook(_Unpack(fields, by_keyword), with_kwargs=True, prepend=True)


def give_scores(module: "nn.Module") -> None:
    module.register_forward_hook(_scores)


@dataclass(frozen=True)
class _Unpack:
    fields: Fields
    by_keyword: bool

    def __call__(self, module: "nn.Module", arguments: tuple, keywords: dict) -> tuple[tuple, dict]:
        inputs = unpacked(arguments[0], self.fields)
        return ((), inputs) if self.by_keyword else ((inputs,), {})


def _scores(module: "nn.Module", arguments: tuple, outputs: Any) -> Any:
    return scores_in(outputs)
