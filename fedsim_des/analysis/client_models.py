"""One client's own model, from a run's file of them."""

from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import safe_open

from fedsim_des.analysis.folder import Folder
from fedsim_des.core.errors import InputError, unknown
from fedsim_des.core.stored import naming_damage
from fedsim_des.core.tables import CLIENT_IDS, MOST_FINE_TUNED_BYTES, client_models_path

if TYPE_CHECKING:
    import torch


def own_tensors(folder: Folder, run: int, model: Path, client: int | str | None) -> dict[str, "torch.Tensor"]:
    """Those in which a client's model differs from the run's. `client` is its id, or the data's name for it."""
    point, (method, seed) = int(folder.points_of(folder.runs)[run]), folder.runs.loc[run, ["method", "seed"]]
    entry, path = folder.points[point]["methods"][method], client_models_path(model)
    if client is None:
        if entry.get("algorithm") == "local_only":
            raise InputError(f"'{method}' has no shared model: say whose you want, with `client=`")
        return {}
    number = _number(folder, point, seed, client)
    if not path.is_file() and path.name not in folder._written.get("models", ()):
        if folder.runs["status"][run] == "error":
            raise InputError(f"no clients' models were saved for '{method}' with seed {seed}: its status is error")
        if isinstance(entry.get("definition", {}).get("fine_tune"), dict):
            limit = f"{MOST_FINE_TUNED_BYTES // 2**20} MiB"
            raise InputError(f"the fine-tuned models of '{method}' were not saved: a run's take more than {limit}")
        return {}
    with naming_damage(path), safe_open(path, "pt") as file:
        clients = file.get_tensor(CLIENT_IDS).tolist()
        if number not in clients:
            return {}
        row, names = clients.index(number), set(file.keys()) - {CLIENT_IDS}
        return {name: file.get_slice(name)[row : row + 1][0].clone() for name in names}


def _number(folder: Folder, point: int, seed: int, client: int | str) -> int:
    fleet = folder.rows_at(folder.clients, point).query(f"seed == {seed}")
    if isinstance(client, str) and "name" in fleet:
        numbers = dict(zip(fleet["name"], fleet["client"], strict=True))
        if client not in numbers:
            raise InputError(unknown("client", client, numbers))
        return int(numbers[client])
    if not isinstance(client, Integral) or not 0 <= int(client) < len(fleet):
        raise InputError(f"there is no client {client!r}: they are numbered from 0 to {len(fleet) - 1}")
    return int(client)
