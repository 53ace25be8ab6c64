"""The arithmetic of a model, by kind of operation. `problems` counts it, and `world` turns it into time."""

from dataclasses import dataclass
from typing import NamedTuple


class Counts(NamedTuple):
    """Floating-point operations by kind, where a multiply-add is two, and the calls that carry them out."""

    matmul: float = 0
    """In products of matrices: linear and recurrent layers, and attention."""
    convolution: float = 0
    """In convolutions that mix channels, grouped and transposed ones included."""
    depthwise: float = 0
    """In convolutions that filter each channel by itself."""
    elementwise: float = 0
    """One for each value that any other operator handles: activations, normalisation, pooling, look-ups, copies."""
    calls: float = 0
    """The operators that are called. Each has a fixed cost, which is most of a small model's time."""

    @property
    def flops(self) -> float:
        return self.matmul + self.convolution + self.depthwise + self.elementwise


class Pass(NamedTuple):
    """One pass over a minibatch."""

    per_step: Counts
    """What does not grow with the batch, such as the update of the parameters."""
    per_sample: Counts


@dataclass(frozen=True)
class Operations:
    """What a model computes."""

    training: Pass
    """A step of SGD: the loss, the gradients of the trainable parameters, and their update."""
    forward: Pass
    """The loss alone, with no gradient."""

    def of(self, forward: bool = False) -> Pass:
        return self.forward if forward else self.training

    def flops(self, forward: bool = False) -> float:
        """All floating-point operations for one sample."""
        return self.of(forward).per_sample.flops
