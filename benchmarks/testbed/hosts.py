"""One real run: this process is the server, and forks a process for each client."""

import csv
import multiprocessing
import select
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, SimpleQueue

import numpy as np

from benchmarks.testbed.channel import Channel, Message
from benchmarks.testbed.network import (
    HOST_PRIORITY,
    SERVER,
    TRAINING_PRIORITY,
    Network,
    address,
    die_with_parent,
    set_priority,
)
from benchmarks.testbed.setting import Measured, Setting
from benchmarks.testbed.tasks import Task

FORK = multiprocessing.get_context("fork")
PORT = 9000
CANCEL = Message(0, 0, 64, np.zeros(0, np.float32))


def run(setting: Setting, task: Task, forwarder: Path, folder: Path) -> Measured:
    """Writes the job log and each sender's TCP states to `folder`. Call it in a process of its own."""
    network = Network(setting, forwarder)
    channels = [Channel(network, *_ends(client), setting.connection == "kept") for client in range(setting.clients)]
    ready = FORK.Barrier(setting.clients + 1)
    arguments = setting, task, network, ready, folder
    clients = [FORK.Process(target=_client, args=(client, *arguments)) for client in range(setting.clients)]
    for process in clients:
        process.start()
    set_priority(HOST_PRIORITY)
    for channel in channels:
        if channel.kept:
            channel.accept()
    ready.wait()
    server = Server(setting, task.start(), channels)
    network.start_clock()
    server.run()
    set_priority(0)
    for process in clients:
        process.terminate()
        process.join()
    lateness = network.close() | {"overrun_s": round(sum(server.overruns.values()), 4)}
    for client, channel in enumerate(channels):
        channel.note_end()
        _write(folder / f"tcp-down-{client}.csv", channel.transfers)
    _write(folder / "jobs.csv", server.jobs)
    return Measured(setting, server.ends, lateness, [round(task.loss(model), 5) for model in server.models])


def _ends(client: int) -> list[tuple[str, int]]:
    return [(SERVER, PORT + client), (address(client), PORT)]


def _client(client: int, setting: Setting, task: Task, network: Network, ready: threading.Barrier, out: Path) -> None:
    die_with_parent()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    network.clients.enter()
    task.update(client, task.start(), 1, 1, 0)  # The first step is slow.
    set_priority(HOST_PRIORITY)
    channel = Channel(network, *reversed(_ends(client)), setting.connection == "kept")
    if channel.kept:
        channel.connect()
    ready.wait()
    try:
        # Until the server ends this process.
        for earlier, job in enumerate(job for job in channel if job.steps):
            began = time.monotonic()
            due = began + setting.overhead[client] + job.steps * setting.step[client]
            set_priority(TRAINING_PRIORITY)
            update = task.update(client, job.vector, job.round, job.steps, earlier)
            set_priority(HOST_PRIORITY)
            if not select.select([channel.incoming], [], [], max(due - time.monotonic(), 0))[0]:
                now = time.monotonic()
                channel.send(job._replace(vector=update, download_end=began, compute_end=now, overrun=now - due))
    finally:
        set_priority(0)
        channel.note_end()
        _write(out / f"tcp-up-{client}.csv", channel.transfers)


class Server:
    def __init__(self, setting: Setting, model: np.ndarray, channels: list[Channel]) -> None:
        self.setting, self.model, self.channels = setting, model, channels
        self.senders = [ThreadPoolExecutor(1) for _ in channels]
        self.arrivals: SimpleQueue[tuple[int, Message, float]] = SimpleQueue()
        self.sent: dict[int, tuple[int, float]] = {}
        """For each busy client, its job's round and start."""
        self.ends: list[float] = []
        self.models: list[np.ndarray] = []
        self.jobs: list[dict[str, float]] = []
        self.overruns: dict[int, float] = {}
        """That of the reply that closed each round."""
        for client, sender in enumerate(self.senders):
            sender.submit(int).result()  # Starts its thread.
            threading.Thread(target=self._listen, args=(client,), daemon=True).start()

    def run(self) -> None:
        epoch = time.monotonic()
        for number in range(1, self.setting.rounds + 1):
            self.model = self.model + (self._fedbuff if self.setting.buffer else self._fedavg)(number)
            self.ends.append(round(time.monotonic() - epoch, 4))
            self.models.append(self.model)

    def _fedavg(self, number: int) -> np.ndarray:
        setting = self.setting
        weights = dict(setting.draws[number - 1]) if setting.draws else dict.fromkeys(range(setting.clients), 1.0)
        close = setting.deadline and time.monotonic() + setting.deadline
        for client in weights:
            self._send(client, number)
        updates = {}
        while self.sent and (arrival := self._receive(number, close)):
            updates[arrival[0]] = arrival[1].vector
        for client in self.sent:
            self.senders[client].submit(self.channels[client].send, CANCEL)
        self.sent.clear()
        total = sum(weights[client] * update for client, update in updates.items())
        return total if setting.draws else total / max(len(updates), 1)

    def _fedbuff(self, number: int) -> np.ndarray:
        total = 0
        for _ in range(self.setting.buffer):
            for client in range(self.setting.clients):
                if client not in self.sent:
                    self._send(client, number)
            _, reply = self._receive(number)
            total = total + reply.vector / (1 + number - reply.round) ** 0.5
        return total / self.setting.buffer

    def _send(self, client: int, number: int) -> None:
        steps, size = (values[(number - 1) % len(values)] for values in (self.setting.steps, self.setting.payload))
        self.sent[client] = number, time.monotonic()
        self.senders[client].submit(self.channels[client].send, Message(number, steps, size, self.model))

    def _listen(self, client: int) -> None:
        with suppress(OSError):
            for reply in self.channels[client]:
                self.arrivals.put((client, reply, time.monotonic()))

    def _receive(self, number: int, close: float | None = None) -> tuple[int, Message] | None:
        """The next reply to a job that was not cancelled, or None at the time `close`."""
        while True:
            try:
                client, reply, end = self.arrivals.get(timeout=close and max(close - time.monotonic(), 0))
            except Empty:
                return None
            if client in self.sent and self.sent[client][0] == reply.round:
                break
        _, start = self.sent.pop(client)
        phases = np.diff([start, reply.download_end, reply.compute_end, end]).round(4)
        self.jobs.append(
            {"client": client, "round": reply.round, "steps": reply.steps}
            | dict.fromkeys(("bytes_down", "bytes_up"), reply.size)
            | dict(zip(("download_s", "compute_s", "upload_s"), phases, strict=True))
            | {"total_s": round(end - start, 4)}
        )
        self.overruns[number] = reply.overrun
        return client, reply


def _write(path: Path, rows: list[dict[str, float]]) -> None:
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0] if rows else [], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
