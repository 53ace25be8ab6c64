"""The clients' side: one ClientApp, and a context for each node."""

import traceback
from collections import Counter
from typing import NamedTuple

import torch
from flwr.app import Context, Error, Message, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.constant import SUPERLINK_NODE_ID, ErrorCode
from flwr.supercore.task_identity import TaskIdentity

from fedsim_des.core.errors import InputError
from fedsim_des.core.usercode import seeded_globals
from fedsim_des.core.work import Declared
from fedsim_des.federation.federation import Federation
from fedsim_des.flower import messages
from fedsim_des.flower.counting import counting
from fedsim_des.flower.project import Config

RUN_ID = 1
FIRST_NODE = SUPERLINK_NODE_ID + 1
"""The node id of client 0."""


class Done(NamedTuple):
    """What comes of a message, if its job lives long enough."""

    reply: Message
    work: Declared
    state: RecordDict


class Nodes:
    app: ClientApp

    def __init__(self, config: Config, fed: Federation) -> None:
        self.config, self.fed = config, fed
        self.states: dict[int, RecordDict] = {}
        self.at_work = False
        self._jobs, self._successes, self._failures = Counter[int](), Counter[str](), Counter[str]()
        self._failed: dict[str, str] = {}

    def run(self, client: int, message: Message) -> Done:
        """A job's time follows from its reply, so the app runs as the job is sent, on a copy of the node's state."""
        kind, down, config = messages.category(message), messages.size(message), messages.settings(message, self.config)
        place = {"partition-id": client, "num-partitions": self.fed.clients}
        state = messages.copied(self.states.get(client) or RecordDict())
        context = Context(RUN_ID, FIRST_NODE + client, dict(place), state, dict(self.config))
        has_model = bool(messages.arrays(message.content))
        with counting() as count:
            reply = self._call(client, message, context)
        if reply.has_error():
            self.fed.record("client_errors", client=client, message=kind, error=reply.error.reason or "")
        metrics, steps, samples = messages.reported(reply), 0, 0
        # Without either, it is a step of a protocol, such as secure aggregation's exchange of keys.
        if reply.has_content() and (has_model or metrics or count.steps):
            steps, samples = self._timed(client, kind, messages.effort(kind, config, metrics, count))
        return Done(reply, Declared(steps, samples, down, messages.size(reply), kind != "train"), context.state)

    def check(self, patience: int = 0) -> None:
        """Flower carries on past a client that raises. If all do, the run would only hide the fault."""
        for kind, failure in self._failed.items():
            if not self._successes[kind] and self._failures[kind] > patience:
                raise RuntimeError(f"the ClientApp raised on every '{kind}' message:\n{failure}")

    def _call(self, client: int, message: Message, context: Context) -> Message:
        self._jobs[client] += 1
        self.at_work, TaskIdentity.node_id = True, context.node_id
        kind = messages.category(message)
        try:
            # The server's generators and its `no_grad` are not the client's.
            with seeded_globals(self.fed.seed, "flower job", client, self._jobs[client]), torch.enable_grad():
                reply = messages.delivered(self.app(message, context))
            self._successes[kind] += 1
            return reply
        except Exception as error:
            self._failed[kind] = traceback.format_exc()
            self._failures[kind] += 1
            cause = f"{type(error).__name__}: {error}"
            return Message(Error(ErrorCode.CLIENT_APP_RAISED_EXCEPTION, cause), reply_to=message)
        finally:
            self.at_work, TaskIdentity.node_id = False, SUPERLINK_NODE_ID

    def _timed(self, client: int, kind: str, effort: messages.Effort) -> tuple[int, int]:
        """The steps and the samples, with a stand-in for one that is unknown and that the job's time does not need."""
        if None in effort:
            group = self.fed.oracle.group(client)
            if effort.samples is None and group.times_samples:
                raise InputError(
                    f"compute time is per sample, and the app does not tell the samples of a '{kind}' job: report "
                    "`num-examples`, with a `batch-size` beside any `local-steps`, or give a `compute` for each job"
                )
            if effort.steps is None and (group.compute_unit == "s/step" or (group.device and group.compute is None)):
                raise InputError(
                    "compute time is per step, and the app does not tell its steps: report the metric `num-steps`, "
                    "configure `local-steps` or `batch-size`, or give a `compute` per sample or for each job"
                )
        return 1 if effort.steps is None else effort.steps, effort.samples or 0
