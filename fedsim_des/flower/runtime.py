"""One run of an app. A ServerApp is one blocking call, so it runs in a greenlet that pauses after each round."""

import gc
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch
from flwr.app import Context, RecordDict
from flwr.common.constant import SUPERLINK_NODE_ID, SType
from flwr.supercore import telemetry
from flwr.supercore.task_identity import TaskIdentity
from greenlet import GreenletExit, getcurrent, greenlet

from fedsim_des.core.streams import stream
from fedsim_des.core.threads import one_thread
from fedsim_des.core.usercode import reseed_globals
from fedsim_des.core.work import Vector
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import RunEnded
from fedsim_des.flower import joblog, strategies
from fedsim_des.flower.clock import Clock
from fedsim_des.flower.grid import SimulatedGrid
from fedsim_des.flower.nodes import RUN_ID, Nodes
from fedsim_des.flower.project import AppModules, Config, Project
from fedsim_des.flower.rounds import RoundEnds

# The caller may have imported Flower before this package could set its environment.
telemetry.FLWR_TELEMETRY_ENABLED = "0"
PATIENCE = 20
"""Jobs in which a ClientApp may raise before its first success, since a small first cohort may be all unlucky."""


class Runtime:
    def __init__(self, project: Project, config: Config, fed: Federation) -> None:
        self.config, self.fed, self.modules = config, fed, AppModules(project)
        self.nodes, self.rounds = Nodes(config, fed), RoundEnds(self._pause)
        self.grid = SimulatedGrid(fed, self.nodes, self.rounds)
        self.clock = Clock(self.grid, self.modules.holds)
        self._replacements = [
            *self.clock.replacements(),
            *strategies.replacements(self.grid),
            *((TaskIdentity, name, RUN_ID) for name in ("_run_id", "_task_id")),
            (joblog, "simulated", True),
            (TaskIdentity, "_node_id", SUPERLINK_NODE_ID),
        ]
        self._server, self._round, self._over = greenlet(self._serve), 0, False

    async def next_round(self) -> dict[str, float]:
        """Run the app to the end of its start, or of its next round. Gives that round's metrics."""
        with self._simulated():
            metrics = self._server.switch()
        used, self.grid.used = self.grid.used, []
        await self.fed.use(used)
        if metrics:
            self.fed.record("app_metrics", round=self._round, metric=list(metrics), value=list(metrics.values()))
        self._round += 1
        return metrics

    def close(self) -> dict[str, Vector]:
        """Unwind the app, wherever it is, and give the model of its last whole round."""
        with self._simulated(), suppress(Exception, RunEnded):
            self._over = True
            self._server.throw()
        model = {name: array.numpy() for name, array in self.rounds.model.items() if array.stype == SType.NUMPY}
        # A file of tensors takes only numbers, in rows.
        return {name: array.copy(order="C") for name, array in model.items() if array.dtype.kind in "biuf"}

    def _serve(self) -> None:
        key = int(stream(self.fed.seed, "flower server").integers(2**32))
        reseed_globals(key)
        torch.manual_seed(key)
        try:
            app, self.nodes.app = self.modules.load("serverapp"), self.modules.load("clientapp")
            self.clock.set_dates(self.modules.loaded())
            with one_thread():  # It adds the libraries that the app has brought in.
                app(self.grid, Context(RUN_ID, SUPERLINK_NODE_ID, {}, RecordDict(), dict(self.config)))
        except (RunEnded, GreenletExit, KeyboardInterrupt):
            raise
        except Exception:
            self.nodes.check()
            raise
        except BaseException as error:  # Flower's own errors are no Exception, and would end the whole study.
            raise RuntimeError(f"the ServerApp ended with {type(error).__name__}: {error}") from error
        self.nodes.check()
        self.rounds.end()
        raise RunEnded("budget", "the app has ended")

    def _pause(self, metrics: dict[str, float]) -> None:
        if self._over:
            raise GreenletExit
        self.nodes.check(PATIENCE)
        caller = getcurrent().parent
        assert caller is not None
        caller.switch(metrics)
        self.grid.resume()

    @contextmanager
    def _simulated(self) -> Iterator[None]:
        """All that is changed for the app is changed only while it runs."""
        logger = logging.getLogger("flwr")
        with self.modules.importable(), self.clock.running(), one_thread(), ExitStack() as undo:
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
            # A study collects seldom, and Flower's records leave cycles that hold whole models.
            undo.callback(gc.set_threshold, *gc.get_threshold())
            gc.set_threshold(700)
            for owner, name, value in self._replacements:
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
            yield
