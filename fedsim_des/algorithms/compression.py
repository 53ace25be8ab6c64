"""Compressed uploads. Their size is known before the numbers are, so it can set the transfer time."""

import math

import numpy as np
from pydantic import Field

from fedsim_des.core.options import Component
from fedsim_des.core.streams import stream
from fedsim_des.core.work import Vector
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply
from fedsim_des.federation.setting import Setting


class Compression(Component, family="compression"):
    """Shrinks each client's update. Buffers travel whole."""

    error_feedback: bool = True
    """A client keeps what compression removed from a used update, and adds it to its next one."""

    def size(self, parameters: int, parameter_bytes: int) -> int:
        """The bytes of one compressed update."""
        raise NotImplementedError(f"{type(self).__name__} needs a `size` method")

    def compress(self, update: Vector, rng: np.random.Generator) -> Vector:
        """The update as the server decodes it."""
        raise NotImplementedError(f"{type(self).__name__} needs a `compress` method")

    def vectors(self, setting: Setting) -> float:
        """The upload as a share of the whole model."""
        buffers = setting.model_bytes - setting.parameters * setting.parameter_bytes
        return (self.size(setting.parameters, setting.parameter_bytes) + buffers) / setting.model_bytes

    def decode(self, reply: Reply, residuals: dict[int, Vector], fed: Federation) -> Vector:
        update = reply.update + residuals.get(reply.client, 0.0)
        sent = self.compress(update, stream(fed.seed, "compression", reply.client, reply.job.number))
        if self.error_feedback:
            residuals[reply.client] = update - sent
        return sent


class TopK(Compression, kind="top_k"):
    """Sends the entries of largest magnitude, each with a 4-byte index."""

    fraction: float = Field(0.01, gt=0, le=1)
    """The share of entries kept, rounded up."""

    def size(self, parameters: int, parameter_bytes: int) -> int:
        # Beyond some density the plain vector is the shorter message.
        return min(self._kept(parameters) * (parameter_bytes + 4), parameters * parameter_bytes)

    def compress(self, update: Vector, rng: np.random.Generator) -> Vector:
        kept = self._kept(len(update))
        largest = np.argpartition(np.abs(update), -kept)[-kept:]
        sent = np.zeros_like(update)
        sent[largest] = update[largest]
        return sent

    def _kept(self, parameters: int) -> int:
        return max(1, math.ceil(round(self.fraction * parameters, 9)))


class Quantize(Compression, kind="quantize"):
    """Rounds each entry to one of `2 ** bits` even levels between the update's extremes, which are sent too.

    Without error feedback the rounding is random and unbiased. With it, the error must be smaller than the update
    or it would grow from round to round, so entries go to the nearest level and the result is scaled to fit best.
    """

    bits: int = Field(8, ge=1, le=16)
    """Bits for each entry."""

    def size(self, parameters: int, parameter_bytes: int) -> int:
        return math.ceil(parameters * self.bits / 8) + 2 * parameter_bytes

    def compress(self, update: Vector, rng: np.random.Generator) -> Vector:
        low = update.min()
        gap = (update.max() - low) / (2**self.bits - 1)
        if not gap > 0:
            return update
        nudge = 0.5 if self.error_feedback else rng.random(len(update))
        sent = (low + gap * np.minimum(np.floor((update - low) / gap + nudge), 2**self.bits - 1)).astype(update.dtype)
        return sent * ((sent @ update) / (sent @ sent)) if self.error_feedback else sent
