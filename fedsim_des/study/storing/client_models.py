"""The file of a run's models for each client: `clients`, and for each tensor that differs a row for each of them."""

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fedsim_des.core.layout import Layout
from fedsim_des.core.tables import CLIENT_IDS, MOST_FINE_TUNED_BYTES
from fedsim_des.core.work import Buffers, Vector
from fedsim_des.engine.client_models import ClientModels
from fedsim_des.federation.simulation import Simulation

if TYPE_CHECKING:
    from fedsim_des.engine.engine import Engine


def encode_client_models(simulation: Simulation, engine: "Engine") -> bytes | None:
    """None if all clients have the server's model, or their fine-tuned ones are too large to keep."""
    models, layout = simulation.scored(simulation.model)[1], simulation.whole_setting.layout
    if not isinstance(models, ClientModels):
        return None
    if models.adapt and len(models.clients) * layout.bytes > MOST_FINE_TUNED_BYTES:
        return None
    own = None if models.adapt or not simulation.personal else simulation.personal.names
    sources = {key: found for key, found in _sources(layout, engine).items() if own is None or found[0] in own}
    stacks = {key: np.empty((len(models.clients), *like.shape), like.dtype) for key, (_, like) in sources.items()}
    for row, (_, x, buffers) in enumerate(replace(models, run=engine.run)):
        tensors = _tensors(layout, x, buffers)
        for key, (name, like) in sources.items():
            stacks[key][row] = tensors[name] if like.dtype.kind == "f" else tensors[name].round()
    return safetensors.numpy.save(stacks | {CLIENT_IDS: np.array(models.clients, np.int64)})


def _tensors(layout: Layout, x: Vector, buffers: Buffers) -> dict[str, NDArray]:
    return layout.split(x) | ({} if buffers is None else Layout(layout.buffers, 8).split(buffers))


def _sources(layout: Layout, engine: "Engine") -> dict[str, tuple[str, NDArray]]:
    """For each key of the `state_dict`, the tensor that fills it and an example. Tied weights have several keys."""
    x, buffers = np.zeros(layout.size), np.zeros(Layout(layout.buffers, 8).size) if layout.buffers else None
    marks = dict(enumerate(layout.parameters, 100_001))
    for mark, tensor in zip(marks, layout.split(x).values(), strict=True):
        tensor[...] = mark
    found = {}
    for key, value in engine.state_dict(x, buffers, base=False).items():
        if name := key if key in layout.buffers else value.size and marks.get(value.flat[0].item()):
            found[key] = name, value
    return found
