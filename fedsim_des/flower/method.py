"""The algorithm `flower`. It can be described and validated without Flower being imported."""

from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import Field

from fedsim_des.algorithms.algorithm import Algorithm, State
from fedsim_des.core.errors import InputError
from fedsim_des.core.options import ExistingPath
from fedsim_des.core.work import Vector
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.setting import Setting
from fedsim_des.flower.project import Project

if TYPE_CHECKING:
    from fedsim_des.flower.runtime import Runtime

SUPPORTED = "1.42."
"""The grid fills in internals of Flower, which any minor release may change. The extra has the same bound."""


@dataclass
class FlowerState(State):
    runtime: "Runtime"
    metrics: dict[str, float]


class Flower(Algorithm, kind="flower"):
    """An unchanged Flower app, whose messages are the fleet's jobs. It needs the extra `flower`, and no `problem`."""

    self_contained = True

    app: ExistingPath
    """The folder with the app's pyproject.toml."""
    config: dict[str, Any] = Field(default={})
    """Overrides of its run configuration, the table `[tool.flwr.app.config]`."""

    async def init(self, fed: Federation) -> FlowerState:
        from fedsim_des.flower.runtime import Runtime

        project = Project.read(self.app)
        runtime = Runtime(project, project.run_config(self.config), fed)
        return FlowerState(fed.model.x, runtime, await runtime.next_round())

    async def step(self, state: FlowerState, fed: Federation) -> FlowerState:
        return FlowerState(state.x, state.runtime, await state.runtime.next_round())

    def finish(self, state: FlowerState) -> dict[str, Vector] | None:
        return state.runtime.close()

    def check(self, setting: Setting) -> None:
        for key in Algorithm.model_fields:
            if getattr(self, key):
                cause = f"a Flower app makes and combines its own messages, so `{key}` cannot work on it"
                raise InputError(f"{cause}: use a mod or a strategy, and give this method `{key}: null`", (key,))
        Project.read(self.app).run_config(self.config)
        found = next((each.version for each in metadata.distributions(name="flwr")), None)
        if not (found and found.startswith(SUPPORTED)):
            cause = f"this needs flwr {SUPPORTED}x, and {found or 'none'} is installed"
            raise InputError(f"{cause}: pip install 'fedsim-des[flower]'", ("algorithm",))

    def files(self) -> list[Path]:
        """Those whose edit makes a result folder another study's."""
        project = Project.read(self.app)
        return [project.folder / "pyproject.toml", *project.sources()]
