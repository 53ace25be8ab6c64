"""A module that is built once in a process. All else works on copies, which share its frozen parameters."""

import copy
import hashlib
from collections.abc import Callable, Hashable
from functools import cached_property
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor, nn

KEPT = 2
_STARTS_BYTES = 2**26
"""About the most that is kept of the latest seeds' own tensors."""
_kept: dict[Hashable, "Template"] = {}


def frozen(module: "nn.Module") -> "dict[str, Tensor]":
    """The base: the parameters that are not trained, under each of their names in the `state_dict`."""
    held = {id(parameter) for parameter in module.parameters() if not parameter.requires_grad}
    return {name: value for name, value in module.state_dict(keep_vars=True).items() if id(value) in held}


def copy_of(module: "nn.Module") -> "nn.Module":
    """A deep copy, but for the memory of frozen parameters. Moving it to a device leaves the original where it is."""
    from torch import nn

    shared = (each for each in module.parameters() if type(each) is nn.Parameter and not each.requires_grad)
    memo: dict[int, Any] = {id(each): nn.Parameter(each.data, requires_grad=False) for each in shared}
    return copy.deepcopy(module, memo)


class Template:
    """The module as seed 0 initialises it."""

    def __init__(self, module: "nn.Module") -> None:
        self.module = module
        self.base: dict[str, NDArray] = {}
        self.aliases: dict[str, str] = {}
        """The further names of tied parameters, each with its name in `base`."""
        first: dict[int, str] = {}
        for name, value in frozen(module).items():
            if first.setdefault(id(value), name) == name:
                self.base[name] = value.detach().contiguous().numpy()
            else:
                self.aliases[name] = first[id(value)]
        self._starts: dict[int, list[Tensor]] = {}

    @classmethod
    def of(cls, key: Hashable, build: Callable[[], "nn.Module"]) -> "Template":
        if (template := _kept.pop(key, None)) is None:
            while len(_kept) >= KEPT:
                del _kept[next(iter(_kept))]
            template = cls(build())
        _kept[key] = template
        return template

    def for_seed(self, seed: int, build: Callable[[], "nn.Module"]) -> "nn.Module":
        """A copy with the trainable parameters and the buffers that `build` gives, which a seed asks only once."""
        if seed and not self.base:
            return build()
        module = copy_of(self.module)
        if seed:
            starts = self._starts.pop(seed, None) or [each.detach() for each in _own(build())]
            for tensor, start in zip(_own(module), starts, strict=True):
                tensor.detach().copy_(start)
            while self._starts and len(self._starts) * sum(each.nbytes for each in starts) >= _STARTS_BYTES:
                del self._starts[next(iter(self._starts))]
            self._starts[seed] = starts
        return module

    @property
    def base_bytes(self) -> int:
        return sum(array.nbytes for array in self.base.values())

    @cached_property
    def base_name(self) -> str | None:
        """A hash of the base, if there is one."""
        return self.hash_base() if self.base else None

    def hash_base(self) -> str:
        digest = hashlib.sha256(repr(self.aliases).encode())
        for name, array in self.base.items():
            digest.update(repr((name, array.shape, array.dtype.str)).encode())
            digest.update(array.reshape(-1).view("u1").data)
        return digest.hexdigest()[:24]


def _own(module: "nn.Module") -> "list[Tensor]":
    return [*(parameter for parameter in module.parameters() if parameter.requires_grad), *module.buffers()]
