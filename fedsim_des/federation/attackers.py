"""A run's attackers at work. They act on the client, so every channel meets what they forged."""

from dataclasses import dataclass, field, replace
from itertools import chain

import numpy as np

from fedsim_des.core.errors import InputError
from fedsim_des.core.streams import stream
from fedsim_des.core.work import Descend, Fetch, Vector
from fedsim_des.federation import messages
from fedsim_des.federation.pipeline import Seams
from fedsim_des.federation.records import Download, Reply
from fedsim_des.problems.instance import Instance
from fedsim_des.world.attacks import BUFFERS, Attack, Cohort
from fedsim_des.world.fleet import Fleet

MEMORY = 10
"""The cohort of a reply that is used alone is the last so many, itself included."""


@dataclass
class Upload:
    """What a client really computed."""

    vectors: dict[str, Vector]
    by_attacker: bool


@dataclass
class AttackState:
    recent: list[Upload] = field(default_factory=list)


class Attackers:
    def __init__(self, fleet: Fleet, instance: Instance | None, seed: int, seams: Seams) -> None:
        """Without an `instance`, as in a timing-only run, there is nothing to attack."""
        self.fleet, self.seed, self.seams = fleet, seed, seams
        self.training = instance and _relabelled(instance, fleet)
        """The data that jobs train on. Metrics are scored on the true one."""
        attacks = [part.group.attack for part in fleet.parts if part.group.attack]
        self.forges = bool(instance) and any(attack.forges("update") for attack in attacks)

    def forge(self, replies: list[Reply], state: AttackState) -> None:
        """Change the numbers of the attackers among replies that are used together."""
        # A fetched vector follows from an earlier reply, which was forged then.
        replies = [reply for reply in replies if not isinstance(reply.work, Fetch)]
        if private := self.seams.privacy is not None:
            # An honest client's update, or even its presence, would reach the model again through each attacker.
            size = round(1 / self.seams.weight) if self.seams.weight else len(replies)
            replies = [reply for reply in replies if self.fleet.part_of(reply.client).group.attack]
        attacks = [self.fleet.part_of(reply.client).group.attack for reply in replies]
        uploads = [Upload(_computed(reply), attack is not None) for reply, attack in zip(replies, attacks, strict=True)]
        state.recent = [upload for upload in chain(state.recent, uploads) if upload.vectors][-MEMORY:]
        known = uploads if len(uploads) > 1 else state.recent
        cohorts = {name: _cohort(name, known) for name in {name for upload in uploads for name in upload.vectors}}
        for cohort in cohorts.values() if private else ():
            cohort.attackers, cohort.size = len(replies), max(size, len(replies))
        for reply, attack, upload in zip(replies, attacks, uploads, strict=True):
            if attack and upload.vectors and attack.forges("update"):
                rng = stream(self.seed, "attack", reply.client, reply.job.number)
                _send(reply, {name: _forged(attack, own, cohorts[name], rng) for name, own in upload.vectors.items()})


def _relabelled(data: Instance, fleet: Fleet) -> Instance:
    parts = [(part, part.group.attack) for part in fleet.parts if part.group.attack and part.group.attack.relabels]
    if not parts:
        return data
    if data.task == "quadratic":
        raise InputError("a quadratic problem has no labels for an `attack` to change; try `sign_flip`", ("fleet",))
    labels = data.train.y.copy()
    for part, attack in parts:
        rows = data.train.rows[data.offsets[part.first] : data.offsets[part.first + part.count]]
        wrong = np.asarray(attack.relabel(labels[rows], data, stream(part.seed, "attack labels", part.first)))
        if wrong.shape != (shape := (len(rows), *labels.shape[1:])):
            raise InputError(f"{type(attack).__name__}.relabel gave the shape {wrong.shape}, not {shape}", ("fleet",))
        changed = wrong[wrong != labels[rows]]
        if data.task == "classification" and not np.isin(changed, np.arange(data.classes)).all():
            raise InputError(f"{type(attack).__name__}.relabel must give classes 0 to {data.classes - 1}", ("fleet",))
        labels[rows] = wrong
    return replace(data, train=replace(data.train, y=labels))


def _received(reply: Reply) -> Download | Reply:
    """Its `work` and `buffers` are those that the client started from."""
    return reply.download or reply


def _computed(reply: Reply) -> dict[str, Vector]:
    start, result = _received(reply), reply.numbers
    vectors = {name: np.asarray(vector) for name, vector in messages.upload_of(start.work, result).items()}
    if vectors and result.buffers is not None and start.buffers is not None:
        vectors[BUFFERS] = result.buffers - start.buffers
    return vectors


def _cohort(name: str, uploads: list[Upload]) -> Cohort:
    having = [upload for upload in uploads if name in upload.vectors]
    attackers = sum(upload.by_attacker for upload in having)
    return Cohort(name, [upload.vectors[name] for upload in having], attackers, len(having))


def _forged(attack: Attack, vector: Vector, cohort: Cohort, rng: np.random.Generator) -> Vector:
    if not attack.forges(cohort.name):
        return vector
    forged = np.asarray(attack.forge(vector, cohort, rng), vector.dtype)
    if forged.shape != vector.shape:
        raise ValueError(f"{type(attack).__name__}.forge gave the shape {forged.shape}, not {vector.shape}")
    return forged


def _send(reply: Reply, vectors: dict[str, Vector]) -> None:
    """Make the reply's numbers those of a client that had computed these vectors."""
    start, change = _received(reply), vectors.pop(BUFFERS, None)
    result = messages.as_uploaded(reply.numbers, vectors)
    if isinstance(start.work, Descend):
        result.x, result.update = start.work.start + vectors["update"], None
    if change is not None:
        result.buffers = change + np.asarray(start.buffers)
    reply.result = result
