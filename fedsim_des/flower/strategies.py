"""Following Flower's strategies from round to round, and running the legacy ones without their threads."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from flwr.app import Message
from flwr.common import Code, Parameters
from flwr.compat.common import recorddict_compat as compat
from flwr.server import server as legacy_server
from flwr.server.client_manager import ClientManager
from flwr.server.compat import app as legacy_app
from flwr.server.compat.grid_client_proxy import GridClientProxy
from flwr.server.history import History
from flwr.server.workflow import DefaultWorkflow, default_workflows
from flwr.server.workflow.constant import MAIN_PARAMS_RECORD
from flwr.serverapp.strategy import Result, Strategy

from fedsim_des.flower.clock import Replacement
from fedsim_des.flower.grid import SimulatedGrid
from fedsim_des.flower.rounds import Arrays

_EXCHANGES: dict[str, tuple[Callable, Callable]] = {
    "train": (compat.fitins_to_recorddict, partial(compat.recorddict_to_fitres, keep_input=False)),
    "evaluate": (compat.evaluateins_to_recorddict, compat.recorddict_to_evaluateres),
}


def replacements(grid: SimulatedGrid) -> list[Replacement]:
    rounds, start, run_fl, run_workflow = grid.rounds, Strategy.start, legacy_app.run_fl, DefaultWorkflow.__call__

    def followed_start(strategy: Strategy, *arguments: Any, **named: Any) -> Result:
        with rounds.led_by(strategy, "configure_train", lambda server_round, arrays, *_, **__: dict(arrays.items())):
            result = start(strategy, *arguments, **named)
        rounds.holds(dict(result.arrays.items()))
        return result

    def followed_server(server: legacy_server.Server, config: Any) -> History:
        with rounds.led_by(server.strategy, "configure_fit", _legacy_model):
            history = run_fl(server, config)
        rounds.holds(_legacy_model(0, server.parameters))
        return history

    def followed_workflow(workflow: DefaultWorkflow, grid: SimulatedGrid, context: Any) -> None:
        with rounds.led_by(context.strategy, "configure_fit", _legacy_model):
            run_workflow(workflow, grid, context)
        rounds.holds(dict(context.state[MAIN_PARAMS_RECORD].items()))

    def followed(kept: type) -> Replacement:
        make = vars(kept)["__init__"]

        def made(self: Any, *arguments: Any, **named: Any) -> None:
            make(self, *arguments, **named)
            rounds.metrics.follow(self)

        return kept, "__init__", made

    return [
        (Strategy, "start", followed_start),
        (legacy_app, "run_fl", followed_server),
        (DefaultWorkflow, "__call__", followed_workflow),
        followed(Result),
        followed(History),
        (legacy_server, "fit_clients", partial(_ask, grid, "train")),
        (legacy_server, "evaluate_clients", partial(_ask, grid, "evaluate")),
        (legacy_server, "reconnect_clients", lambda *_, **__: ([], [])),
        (legacy_app, "start_update_client_manager_thread", _connect),
        (default_workflows, "start_update_client_manager_thread", _connect),
    ]


def _legacy_model(server_round: int, parameters: Parameters, *_: Any, **__: Any) -> Arrays:
    return dict(compat.parameters_to_arrayrecord(parameters, keep_input=True).items()) if parameters.tensors else {}


def _ask(
    grid: SimulatedGrid, kind: str, client_instructions: list, max_workers: Any, timeout: float | None, group_id: int
) -> tuple[list, list]:
    """Send a round's messages together. Flower gives each a thread, and one clock would add up their times."""
    encode, decode = _EXCHANGES[kind]
    asked = [
        (proxy, Message(encode(ins, keep_input=True), proxy.node_id, kind, ttl=timeout, group_id=str(group_id)))
        for proxy, ins in client_instructions
    ]
    replies = grid.send_and_receive([message for _, message in asked])
    proxies = {message.metadata.message_id: proxy for proxy, message in asked}
    results: list[Any] = []
    failures: list[Any] = []
    for reply in replies:
        if reply.has_error():
            failures.append(ValueError(f"Message contains an Error (reason: {reply.error.reason})."))
        else:
            result = decode(reply.content)
            pair = proxies[reply.metadata.reply_to_message_id], result
            (results if result.status.code == Code.OK else failures).append(pair)
    return results, failures


def _connect(grid: SimulatedGrid, manager: ClientManager) -> tuple[Any, Any, Any]:
    """Keep a client manager up to date as it is used. It gives stand-ins for a thread and two events."""
    proxies: dict[int, GridClientProxy] = {}

    def update() -> None:
        nodes = grid.get_node_ids()
        for node in sorted(proxies.keys() - nodes):
            manager.unregister(proxies.pop(node))
        for node in nodes:
            if node not in proxies:
                proxies[node] = GridClientProxy(node, grid, grid.run.run_id)
                manager.register(proxies[node])

    def updated(method: Callable) -> Callable:
        def call(*arguments: Any, **named: Any) -> Any:
            update()
            return method(*arguments, **named)

        return call

    def wait_for(num_clients: int, timeout: float = 86_400) -> bool:
        until = grid.fed.now + timeout
        while manager.num_available() < num_clients and grid.before(until):
            grid.wait_for_node(until)
        return manager.num_available() >= num_clients

    vars(manager).update({name: updated(getattr(manager, name)) for name in ("num_available", "all", "sample")})
    vars(manager)["wait_for"] = wait_for
    nothing = SimpleNamespace(join=lambda: None, set=lambda: None, wait=lambda: None)
    return nothing, nothing, nothing
