"""Sums of replies that a method may not see alone, under `privacy` or `secure_aggregation`.

The numbers of such a reply are taken out of its reach when it is used. So no method, a user's included, can learn
anything from them but through these sums.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.core.work import Buffers, Descend, Vector
from fedsim_des.federation.combiners import weighted_sum
from fedsim_des.federation.pipeline import Seams
from fedsim_des.federation.privacy import ONE_SUM_A_SAMPLE, Mechanism
from fedsim_des.federation.records import SEALED, Model, Reply
from fedsim_des.federation.setting import Setting


class SealedSums:
    def __init__(
        self, seams: Seams, setting: Setting, always_online: bool, rng: Callable[[str], np.random.Generator]
    ) -> None:
        self.seams, self.rng, self.timing_only = seams, rng, setting.timing_only
        self.mechanism = Mechanism(seams.privacy, setting, always_online) if seams.privacy else None
        self.unmasked: dict[int, int] = {}
        """For each secure sum of the open round that has yet to be read, by its contact: the replies in it."""
        self._buffer_change: Vector | None = None

    def total(self, replies: Sequence[Reply], weights: list[float], model: Model) -> Vector:
        if any(type(reply.work) is not Descend for reply in replies):
            raise InputError(SEALED)
        if self.seams.secure:
            self._check_whole(replies)
        mechanism = self.mechanism
        if not (replies or (mechanism and mechanism.draw)):
            return np.zeros_like(model.x)
        if mechanism:
            # A weight that follows who came, as 1 / replies does, lets one client's coin move all the others' terms.
            if mechanism.draw and any(weight != self.seams.weight for weight in weights):
                raise InputError(ONE_SUM_A_SAMPLE)
            mechanism.charge([reply.client for reply in replies])
        if self.timing_only:
            return np.zeros_like(model.x)
        largest = max([self.seams.weight or 0.0, *map(abs, weights)])
        if mechanism:
            return self._private(mechanism, replies, weights, largest, model.x)
        assert self.seams.secure
        rng, rounded, scale = self.rng("rounding"), self.seams.secure.rounded, largest or 1.0
        terms = (rounded(weight / scale * _update(reply), rng) for reply, weight in zip(replies, weights, strict=True))
        return weighted_sum(terms, [scale] * len(replies))

    def close_round(self, buffers: Buffers, mixing: float) -> Buffers:
        """The buffers as the round's private sum leaves them."""
        change, self._buffer_change = self._buffer_change, None
        self.unmasked.clear()
        if self.mechanism and self.mechanism.draw:
            raise InputError(ONE_SUM_A_SAMPLE)
        if not self.mechanism or buffers is None or change is None:
            return buffers
        return self.mechanism.moved(buffers, mixing * change)

    def _private(
        self, mechanism: Mechanism, replies: Sequence[Reply], weights: list[float], largest: float, x: Vector
    ) -> Vector:
        rng, clip, secure = self.rng("privacy"), mechanism.state.clip, self.seams.secure
        total, unclipped = mechanism.noise(x, largest, rng), 0
        for reply, weight in zip(replies, weights, strict=True):
            assert reply.sealed
            vector = mechanism.with_statistics(_update(reply), reply.buffers, reply.sealed.buffers)
            norm = math.sqrt(np.vdot(vector, vector))
            unclipped += norm <= clip
            if not (math.isfinite(norm) and weight):  # No factor bounds an update that has overflowed.
                continue
            factor = weight * clip / max(norm, clip)
            if secure:
                vector, factor = secure.rounded_within(factor / largest * vector, clip, self.rng("rounding")), largest
            total += factor * vector
        if mechanism.options.clip == "adaptive":
            expected = 1 / self.seams.weight if self.seams.weight else len(replies)
            mechanism.adapt(unclipped, len(replies), expected, rng)
        self._buffer_change = total[len(x) :]
        return total[: len(x)]

    def _check_whole(self, replies: Sequence[Reply]) -> None:
        for contact, count in Counter(reply.contact.id for reply in replies).items():
            if self.unmasked.pop(contact, 0) != count:
                raise InputError(
                    "`secure_aggregation` gives one sum for each contact: pass all its usable replies to "
                    "`fed.aggregate`, once, in the round that asked for them"
                )


def _update(reply: Reply) -> Vector:
    result = reply.sealed
    if result is None:
        raise RuntimeError("this reply has no numbers yet: `await fed.use([reply])` computes them")
    return np.asarray(result.x - reply.work.start if result.update is None else result.update)  # type: ignore[union-attr,operator]
