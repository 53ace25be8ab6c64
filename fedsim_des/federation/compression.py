"""Channels that shrink each vector."""

import math
from typing import Any, Literal

import numpy as np
from pydantic import Field

from fedsim_des.core.layout import Layout
from fedsim_des.core.work import Vector
from fedsim_des.federation.channels import Channel
from fedsim_des.federation.messages import Message


class Compression(Channel):
    """Shrinks each vector of a message by itself. Buffers travel whole."""

    error_feedback: bool = True
    """A client keeps what compression removed from an upload that was used, and adds it to its next one."""
    differences: bool = True
    """A download is the model's change, compressed. A client that missed some gets each, or the whole model if that
    is shorter. Otherwise the model itself is compressed."""

    def vector_bytes(self, layout: Layout) -> float:
        """The bytes of one compressed vector."""
        raise NotImplementedError(f"{type(self).__name__} needs a `vector_bytes` method")

    def compress(self, vector: Vector, rng: np.random.Generator) -> Vector:
        """The vector as its receiver decodes it."""
        raise NotImplementedError(f"{type(self).__name__} needs a `compress` method")

    def size(self, size: float, layout: Layout) -> float:
        return self.vector_bytes(layout) + layout.buffer_bytes

    def apply(self, message: Message, state: dict[str, Any], rng: np.random.Generator) -> Message:
        sent = {}
        for name, vector in message.vectors.items():
            owed = vector + state[name] if name in state else vector
            sent[name] = self.compress(owed, rng)
            if self.error_feedback and message.client is not None:
                state[name] = owed - sent[name]
        return message.with_vectors(sent)

    def sends_differences(self) -> bool:
        return self.differences

    def vectors_kept(self) -> int:
        return int(self.error_feedback)


class TopK(Compression, kind="top_k"):
    """Sends the entries of largest magnitude, each with a 4-byte index."""

    fraction: float = Field(0.01, gt=0, le=1)
    """The share of entries kept, rounded up."""

    def vector_bytes(self, layout: Layout) -> int:
        # Beyond some density the plain vector is the shorter message.
        return min(self._kept(layout.size) * (layout.value_bytes + 4), layout.size * layout.value_bytes)

    def compress(self, vector: Vector, rng: np.random.Generator) -> Vector:
        kept = self._kept(len(vector))
        largest = np.argpartition(np.abs(vector), -kept)[-kept:]
        sent = np.zeros_like(vector)
        sent[largest] = vector[largest]
        return sent

    def _kept(self, size: int) -> int:
        return max(1, math.ceil(round(self.fraction * size, 9)))


class Quantize(Compression, kind="quantize"):
    """Rounds each entry to one of `2 ** bits` even levels between the vector's extremes, which are sent too.

    Without error feedback the rounding is random and unbiased. With it, the error must be smaller than the vector
    or it would grow from round to round, so entries go to the nearest level and the result is scaled to fit best.
    """

    bits: int = Field(8, ge=1, le=16)
    """Bits for each entry."""
    differences: bool | None = None  # type: ignore[assignment]
    """Whether a download is the model's change, and not the model itself; by default, below 4 bits."""

    def vector_bytes(self, layout: Layout) -> int:
        return math.ceil(layout.size * self.bits / 8) + 2 * layout.value_bytes

    def compress(self, vector: Vector, rng: np.random.Generator) -> Vector:
        low = vector.min()
        gap = (vector.max() - low) / (2**self.bits - 1)
        if not gap > 0:
            return vector
        nudge = 0.5 if self.error_feedback else rng.random(len(vector))
        sent = (low + gap * np.minimum(np.floor((vector - low) / gap + nudge), 2**self.bits - 1)).astype(vector.dtype)
        return sent * ((sent @ vector) / (sent @ sent)) if self.error_feedback else sent

    def sends_differences(self) -> bool:
        return self.bits < 4 if self.differences is None else self.differences


class Cast(Compression, kind="cast"):
    """Rounds each entry to the nearest number of a 16-bit type."""

    dtype: Literal["float16", "bfloat16"] = "float16"
    """`float16` has 11 significant bits, and overflows above 65,504. `bfloat16` has 8, and the range of float32."""
    error_feedback: bool = False
    """A client keeps what rounding removed from an upload that was used, and adds it to its next one."""
    differences: bool = False
    """Whether a download is the model's change, and not the model itself."""

    def vector_bytes(self, layout: Layout) -> int:
        return 2 * layout.size

    def compress(self, vector: Vector, rng: np.random.Generator) -> Vector:
        if self.dtype == "float16":
            return vector.astype(np.float16).astype(vector.dtype)
        fraction, exponent = np.frexp(vector)
        return np.ldexp(np.rint(fraction * 256), exponent - 8)
