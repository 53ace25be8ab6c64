"""Flower's `Grid`, with the fleet behind it: a message is a job, and waiting moves the simulated clock."""

import heapq
import math
import threading
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

import numpy as np
from flwr.app import Error, Message, RecordDict
from flwr.common.constant import ErrorCode
from flwr.serverapp import Grid
from flwr.supercore.run import Run

from fedsim_des.core.errors import InputError
from fedsim_des.core.units import NS, ticks
from fedsim_des.core.work import Result
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply, RunEnded, Selection
from fedsim_des.flower.messages import delivered
from fedsim_des.flower.nodes import FIRST_NODE, RUN_ID, Done, Nodes
from fedsim_des.flower.rounds import RoundEnds

POLL = 0.1
"""The most seconds that a turn of a loop takes, if it polls and never sleeps."""
MOST_IDLE_WAITS = 200_000
"""Waits in a row with no message under way, after which an app counts as stalled."""


@dataclass(eq=False)
class PendingMessage:
    """A message whose reply the server has not taken."""

    id: str
    message: Message
    awaited: bool = True
    """False once it has a reply, or the server has given it up."""


class SimulatedGrid(Grid):
    def __init__(self, fed: Federation, nodes: Nodes, rounds: RoundEnds) -> None:
        self.fed, self.nodes, self.rounds = fed, nodes, rounds
        self.used: list[Reply] = []
        """The jobs of the open round whose replies came in time."""
        self._run, self._thread, self._numbers = Run.create_empty(RUN_ID), threading.get_ident(), count()
        self._awaited: dict[str, PendingMessage] = {}
        self._expiries: list[tuple[float, str]] = []
        self._queues: dict[int, deque[PendingMessage]] = {}
        """A node does one job at a time, and its other messages wait here."""
        self._running: dict[int, tuple[PendingMessage, Done]] = {}
        self._replies: dict[str, tuple[int, Message]] = {}
        self._pulled_in_vain: set[frozenset[str]] = set()
        self._looks = self._idle_waits = 0

    def set_run(self, run: Run) -> None:
        self._run = run

    @property
    def run(self) -> Run:
        return self._run

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> list[int]:
        """The nodes that are online, and those whose loss the server has yet to notice."""
        self._check_thread()
        self.look()
        connected = self.fed.is_available()
        connected[list(self._running)] = True
        return (np.flatnonzero(connected) + FIRST_NODE).tolist()

    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        self._check_thread()
        # Each is copied as it comes, since a generator may change one record from message to message.
        batch = [self._posted(message) for message in messages]
        self.rounds.sending([sent.message for sent in batch])
        clients = []
        for sent in batch:
            metadata = sent.message.metadata
            metadata.created_at, self._awaited[sent.id] = self.fed.now, sent
            if 0 <= (client := metadata.dst_node_id - FIRST_NODE) < self.fed.clients:
                heapq.heappush(self._expiries, (self.fed.now + metadata.ttl, sent.id))
                self._queues.setdefault(client, deque()).append(sent)
                clients.append(client)
            else:
                self._fail(sent, ErrorCode.NODE_UNAVAILABLE, "there is no such node")
        self._start(clients)
        self.look()
        return [sent.id for sent in batch]

    def pull_messages(self, message_ids: Iterable[str]) -> list[Message]:
        self._check_thread()
        ids = frozenset(message_ids)
        if not (replies := self._take(ids)):
            if ids in self._pulled_in_vain:
                self._wait(self.fed.now + POLL)
                replies = self._take(ids)
            else:
                self._pulled_in_vain.add(ids)
        return replies

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> list[Message]:
        ids = self.push_messages(messages)
        until = math.inf if timeout is None else self.fed.now + timeout
        for id in ids:
            while id in self._awaited and self.before(until):
                self._wait(until)
        for id in ids:  # As in a deployment, the job of a message that timed out runs on and keeps its node busy.
            if sent := self._awaited.pop(id, None):
                sent.awaited = False
        return self._take(ids)

    def sleep(self, seconds: float) -> None:
        until = self.fed.now + seconds
        while self.before(until):
            self._wait(until)
        self.look()

    def wait_for_node(self, until: float = math.inf) -> None:
        """Wait until another node may have come online, or until this time."""
        try:
            self._wait(until, or_online=True)
        except RunEnded as ending:
            if ending.status != "stalled":
                raise
            raise RunEnded("stalled", "the app waits for more nodes than are ever online at once") from None

    def resume(self) -> None:
        """Go on after the close of a round, which may have taken time."""
        self._catch_up()

    def look(self) -> None:
        """Note a call that takes no time. An app that makes nothing else is waiting, so let time pass."""
        self._looks += 1
        if self._looks > 1000 + 10 * self.fed.clients:
            looks = self._looks
            self._wait(self.fed.now + POLL)
            self._looks = looks

    def _check_thread(self) -> None:
        if threading.get_ident() != self._thread:
            raise InputError(
                "the app uses its grid from several threads, which one simulated clock cannot follow: "
                "overlap its messages with `push_messages` and `pull_messages`"
            )

    def _posted(self, message: Message) -> PendingMessage:
        id = vars(message.metadata)["_message_id"] = f"{next(self._numbers):064x}"
        return PendingMessage(id, delivered(message))

    def before(self, time: float) -> bool:
        return time == math.inf or self.fed.now < ticks(time) / NS

    def _wait(self, until: float, or_online: bool = False) -> None:
        """Let time pass until something happens, and no longer than `until`."""
        self._idle_waits = 0 if self._running else self._idle_waits + 1
        if self._idle_waits > MOST_IDLE_WAITS:
            raise RunEnded("stalled", f"the app has waited {MOST_IDLE_WAITS:,} times with no message under way")
        expiries = self._expiries
        while expiries and expiries[0][1] not in self._awaited:
            heapq.heappop(expiries)
        until = min(until, expiries[0][0]) if expiries else until
        self._catch_up(self.fed.receive(or_online, None if until == math.inf else until))
        self._pulled_in_vain.clear()
        self._looks = 0

    def _catch_up(self, first: Reply | None = None) -> None:
        """Take in all that has happened by now, and give the nodes that it frees their next messages."""
        ended = [first] if first else []
        while len(ended) < len(self._running) and (job := self.fed.receive(until=self.fed.now)):
            ended.append(job)
        for job in ended:
            self._end(job)
        while self._expiries and not self.before(self._expiries[0][0]):
            if sent := self._awaited.get(heapq.heappop(self._expiries)[1]):
                self._fail(sent, ErrorCode.MESSAGE_UNAVAILABLE, "its time to live is over")
        self._start([job.client for job in ended])

    def _start(self, clients: list[int]) -> None:
        """Send each of these clients its next message, if it is free, in one contact."""
        free = [client for client in dict.fromkeys(clients) if client in self._queues and client not in self._running]
        started = []
        for client, online in zip(free, self.fed.is_available(free).tolist() if free else (), strict=True):
            queue = self._queues[client]
            while queue and client not in self._running:
                metadata = (sent := queue.popleft()).message.metadata
                if not online:
                    self._fail(sent, ErrorCode.NODE_UNAVAILABLE, "the node is offline")
                elif self.before(metadata.created_at + metadata.ttl):
                    self._running[client] = sent, self.nodes.run(client, sent.message)
                    started.append(client)
            if not queue:
                del self._queues[client]
        if started:
            self._looks = 0
            self.fed.send(Selection(np.array(started)), lambda client: self._running[client][1].work)

    def _end(self, job: Reply) -> None:
        sent, done = self._running.pop(job.client)
        if job.job.compute_end is not None:
            self.nodes.states[job.client] = done.state
        if not job.arrived:
            self._fail(sent, ErrorCode.NODE_UNAVAILABLE, "the node dropped out")
        elif sent.awaited:
            self._answer(sent, done.reply)
            if done.reply.has_content():
                job.result = Result()
                self.used.append(job)

    def _fail(self, sent: PendingMessage, code: int, cause: str) -> None:
        if sent.awaited:
            self._answer(sent, Message(Error(code, cause), reply_to=sent.message))

    def _answer(self, sent: PendingMessage, reply: Message) -> None:
        number, sent.awaited = next(self._numbers), False
        vars(reply.metadata).update(_message_id=f"{number:064x}", _created_at=self.fed.now)
        self._replies[sent.id] = number, reply
        del self._awaited[sent.id]

    def _take(self, ids: Iterable[str]) -> list[Message]:
        """The replies that have come to these messages, in the order in which they came."""
        replies = [reply for _, reply in sorted(self._replies.pop(id) for id in ids if id in self._replies)]
        self.rounds.received(replies)
        return replies
