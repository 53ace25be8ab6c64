"""A run's channels at work: the bytes and time of each job's messages, and what their receivers decode."""

import math
from dataclasses import dataclass, field, replace
from itertools import islice
from operator import is_
from typing import Any, NamedTuple

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.core.streams import stream
from fedsim_des.core.work import Buffers, Declared, Gradient, Result, Vector, Work
from fedsim_des.federation import messages
from fedsim_des.federation.channels import Channel
from fedsim_des.federation.combiners import Combiner, Sum
from fedsim_des.federation.messages import CORRECTION, MODEL, Message
from fedsim_des.federation.personal import FineTune
from fedsim_des.federation.privacy import Privacy
from fedsim_des.federation.records import Download, Reply
from fedsim_des.federation.secure import SecureAggregation
from fedsim_des.federation.setting import Setting


@dataclass(frozen=True)
class Seams:
    """What stands between a method and the world. Each chain is in the order of travel, by the keys that set it."""

    down: dict[str, Channel] = field(default_factory=dict)
    up: dict[str, Channel] = field(default_factory=dict)
    combiner: Combiner = field(default_factory=Sum)
    privacy: Privacy | None = None
    secure: SecureAggregation | None = None
    weight: float | None = None
    """The largest weight of a reply, if the method knows it before any has come. Noise is scaled to it."""
    secret_sample: bool = False
    """Whether every round is on a Poisson sample whose privacy is amplified."""
    backhaul: "Seams | None" = None
    """Those between edge servers and the server, for a method that has both tiers."""
    personal: tuple[str, ...] = ()
    """Patterns of the tensors that stay on each client."""
    fine_tune: FineTune | None = None

    @property
    def has_client_models(self) -> bool:
        return bool(self.personal or self.fine_tune)

    @property
    def sealed(self) -> bool:
        """Whether the method sees only sums of replies."""
        return bool(self.privacy or self.secure)


class Traffic(NamedTuple):
    """What a job's messages take."""

    bytes_down: float
    bytes_up: float
    seconds: float = 0.0
    """On the client."""
    download: Download | None = None
    """None where there are no channels, and the client gets its work as it is."""


@dataclass
class Broadcast:
    """Downloads are one stream for all clients, so the server keeps one copy however many there are."""

    round: int = -1
    sources: tuple[Vector, ...] = ()
    vectors: dict[str, Vector] = field(default_factory=dict)
    buffers: Buffers = None
    """The last download as it was meant, and as it is decoded."""
    references: dict[str, Vector] = field(default_factory=dict)
    """Where differences are sent: what a client holds once it has all of them."""
    versions: dict[str, int] = field(default_factory=dict)
    """How many have been sent."""
    held: dict[int, dict[str, int]] = field(default_factory=dict)
    """The versions that each client is known to have."""


@dataclass
class PipelineState:
    senders: dict[tuple[str, int | None], dict[str, Any]] = field(default_factory=dict)
    """Each channel's state on a client, or on the server."""
    broadcast: Broadcast = field(default_factory=Broadcast)
    server_seconds: float = 0.0
    """What the channels have taken on the server in the open round."""
    server: int = 0
    """Keys the draws of downloads, so that edge servers do not round alike."""


class Chain:
    """The channels of one direction, and what they declare for each vector."""

    def __init__(self, channels: dict[str, Channel], setting: Setting) -> None:
        self.channels, layout = channels, setting.layout
        size, self.client_seconds, self.server_seconds = float(layout.bytes), 0.0, 0.0
        for key, channel in channels.items():
            size, (client, server) = channel.size(size, layout), channel.seconds(layout)
            if not all(0 <= amount < math.inf for amount in (size, client, server)):
                raise InputError("its bytes and its seconds must be finite, and not negative", (key,))
            self.client_seconds, self.server_seconds = self.client_seconds + client, self.server_seconds + server
        self.ratio = size / layout.bytes if channels else 1.0
        self.sends_differences = any(channel.sends_differences() for channel in channels.values())


class Pipeline:
    def __init__(self, seams: Seams, setting: Setting, seed: int) -> None:
        self.setting, self.seed = setting, seed
        if seams.privacy:
            seams.privacy.check(setting, seams.secret_sample)
        elif list(setting.stop.budgets()) == ["epsilon"]:
            raise InputError("`stop.epsilon` is the only budget, and this method has no `privacy`, so it would not end")
        self.down, self.up = Chain(seams.down, setting), Chain(seams.up, setting)
        if seams.backhaul:  # Only to check its channels.
            Pipeline(seams.backhaul, setting, seed)
        self.has_channels = bool(seams.down or seams.up)
        self.is_private = seams.privacy is not None
        self.state = PipelineState()

    def traffic(
        self, client: int, work: Work, buffers: Buffers, down: float | None, up: float | None, round: int
    ) -> Traffic:
        """`down` and `up` override how many of the work's vectors travel; those left over are the client's own."""
        if type(work) is Declared:
            return Traffic(work.bytes_down, work.bytes_up)
        payload, (needed_down, needed_up) = self.setting.payload, messages.counts(work)
        down, up = needed_down if down is None else down, needed_up if up is None else up
        if not self.has_channels or (isinstance(work, Gradient) and work.lossless):
            return Traffic(payload * down, payload * up)
        if isinstance(work, Gradient) and ((self.up.channels and up < needed_up) or down < needed_down):
            raise InputError(
                "this method reads gradients or points that it does not send, so they cannot be compressed: "
                "leave out `up=` and `down=`, and use `Gradient(mix=)` to have clients add up their gradients"
            )
        seconds = down * self.down.client_seconds + up * self.up.client_seconds
        download = Download(work, buffers, math.ceil(up))
        if self.down.channels and (count := min(math.ceil(down), needed_down)):
            download = self._download(download, count, round)
            down *= self._mean_size(client, download.versions, count)
        return Traffic(payload * down, payload * (up * self.up.ratio), seconds, download)

    def acknowledge(self, reply: Reply) -> None:
        """A reply that has arrived shows that its client has its download."""
        if reply.download and reply.download.versions:
            self.state.broadcast.held.setdefault(reply.client, {}).update(reply.download.versions)

    def upload(self, reply: Reply) -> Result:
        """What the server decodes of the numbers that a client computed."""
        download, result = reply.download, reply.numbers
        if download is None:
            return result
        vectors = messages.upload_of(download.work, result)
        sent = dict(islice(vectors.items(), download.vectors_up))
        self.state.server_seconds += len(sent) * self.up.server_seconds
        if self.setting.timing_only or not vectors:
            return result
        change = None if result.buffers is None or download.buffers is None else result.buffers - download.buffers
        message = self._apply(self.up, Message(sent, change, self.setting.layout, reply.client), reply.job.number)
        if message.buffers is not None and (message.buffers is not change or download.buffers is not reply.buffers):
            result = replace(result, buffers=message.buffers + np.asarray(reply.buffers))
        return messages.as_uploaded(result, vectors | message.vectors)

    def _download(self, meant: Download, count: int, round: int) -> Download:
        last, sources = self.state.broadcast, messages.sources(meant.work)[:count]
        if not (last.round == round and len(sources) == len(last.sources) and all(map(is_, sources, last.sources))):
            self._broadcast(dict(islice(messages.download_of(meant.work).items(), count)), meant.buffers)
            last.round, last.sources = round, sources
        versions = {name: last.versions[name] for name in last.vectors if name in last.references}
        return Download(messages.as_downloaded(meant.work, last.vectors), last.buffers, meant.vectors_up, versions)

    def _broadcast(self, vectors: dict[str, Vector], buffers: Buffers) -> None:
        last = self.state.broadcast
        known = {name: last.references[name] for name in vectors if name in last.references}
        changes = {name: vector - known[name] if name in known else vector for name, vector in vectors.items()}
        for name in vectors:
            last.versions[name] = last.versions.get(name, 0) + 1
        message = self._apply(self.down, Message(changes, buffers, self.setting.layout), last.versions[MODEL])
        last.vectors, last.buffers = dict(message.vectors), message.buffers
        self.state.server_seconds += len(vectors) * self.down.server_seconds
        for name in (MODEL, CORRECTION) if self.down.sends_differences else ():
            if name in vectors:
                decoded = known[name] + message.vectors[name] if name in known else vectors[name]
                last.vectors[name] = last.references[name] = decoded

    def _mean_size(self, client: int, versions: dict[str, int], count: int) -> float:
        """That of a download's vectors, in whole ones. A client gets every difference that it lacks, or their sum."""
        held, ratio = self.state.broadcast.held.get(client, {}), self.down.ratio
        missed = (max(1, version - held[name]) if name in held else math.inf for name, version in versions.items())
        return (sum(min(1.0, each * ratio) for each in missed) + (count - len(versions)) * ratio) / count

    def _apply(self, chain: Chain, message: Message, number: int) -> Message:
        if self.setting.timing_only:
            return message
        senders, client = self.state.senders, message.client
        sender = self.state.server if client is None else client
        for key, channel in chain.channels.items():
            state, before = senders.get((key, client), {}), message
            message = channel.apply(message, state, stream(self.seed, key, sender, number))
            if not isinstance(message, Message) or _shapes(message) != _shapes(before):
                raise ValueError(f"{type(channel).__name__} must give back vectors of the names and shapes that it got")
            if any(vector.dtype != before.vectors[name].dtype for name, vector in message.vectors.items()):
                typed = {name: each.astype(before.vectors[name].dtype) for name, each in message.vectors.items()}
                message = message.with_vectors(typed)
            if state:
                senders[key, client] = state
        return message


def _shapes(message: Message) -> dict[str, Any]:
    return {name: getattr(vector, "shape", None) for name, vector in message.vectors.items()}
