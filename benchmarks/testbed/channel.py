"""Messages between the server and one client, over real TCP."""

import socket
import struct
import time
from typing import NamedTuple

import numpy as np

from benchmarks.testbed.network import Network

HEADER = struct.Struct("4i3d")
PADDING = memoryview(bytes(20_000_000))
# Offsets in the kernel's `struct tcp_info`, all of 32 bits.
TCP_INFO = {"rto_us": 8, "rtt_us": 68, "ssthresh": 76, "cwnd": 80, "retransmitted": 100, "min_rtt_us": 148}


class Message(NamedTuple):
    """A model or an update, padded to `size` bytes. A job of no steps only cancels the one before it."""

    round: int
    steps: int
    size: int
    vector: np.ndarray
    download_end: float = 0
    compute_end: float = 0
    overrun: float = 0


class Channel:
    """One end. Over a kept connection both directions use the client's; otherwise each sender opens its own."""

    def __init__(self, network: Network, here: tuple[str, int], there: tuple[str, int], kept: bool) -> None:
        self.network, self.here, self.there, self.kept = network, here, there, kept
        self.incoming = network.socket(*here)
        self.incoming.listen()
        self.outgoing: socket.socket | None = None
        self.bin = bytearray(2**18)
        self.transfers: list[dict[str, float]] = []
        """The sender's TCP state as each transfer begins, and once it is over."""

    def connect(self) -> None:
        self.outgoing = self.network.socket(self.here[0])
        self.outgoing.connect(self.there)
        if self.kept:
            self.incoming = self.outgoing

    def accept(self) -> None:
        self.incoming = self.outgoing = self.incoming.accept()[0]

    def send(self, message: Message) -> None:
        self.note_end()
        if not self.kept:
            self.connect()
        head = HEADER.pack(*message[:3], message.vector.nbytes, *message[4:]) + message.vector.tobytes()
        self.outgoing.sendall(head, socket.MSG_MORE)
        self.transfers.append({"round": message.round, "clock": time.monotonic(), **self._state("start")})
        self.outgoing.sendall(PADDING[: message.size - len(head)])

    def __iter__(self) -> "Channel":
        return self

    def __next__(self) -> Message:
        source = self.incoming if self.kept else self.incoming.accept()[0]
        number, steps, size, length, *times = HEADER.unpack(self._read(source, HEADER.size))
        vector = np.frombuffer(self._read(source, length), np.float32).copy()
        for left in range(size - HEADER.size - length, 0, -len(self.bin)):
            self._read(source, min(left, len(self.bin)))
        return Message(number, steps, size, vector, *times)

    def note_end(self) -> None:
        """An idle connection's window stays as the last transfer left it, until the next begins."""
        if self.transfers:
            self.transfers[-1] |= self._state("end")

    def _state(self, when: str) -> dict[str, int]:
        info = self.outgoing.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, 160)
        return {f"{when}_{name}": struct.unpack_from("I", info, offset)[0] for name, offset in TCP_INFO.items()}

    def _read(self, source: socket.socket, size: int) -> memoryview:
        view, done = memoryview(self.bin)[:size], 0
        while done < size:
            if not (count := source.recv_into(view[done:], 0, socket.MSG_WAITALL)):
                raise ConnectionError("the other end has gone")
            done += count
        return view
