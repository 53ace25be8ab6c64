"""Reading a user's module as a chain of known layers."""

from torch import nn

from fedsim_des.engine.fused import Unfusable
from fedsim_des.problems.models import Layer


def chain_of(module: nn.Module) -> list[Layer]:
    raise Unfusable
