"""What travels between the server and a client, as named vectors."""

from dataclasses import dataclass, replace

from fedsim_des.core.layout import Layout
from fedsim_des.core.work import Buffers, Descend, Gradient, Loss, Result, Vector, Work

MODEL, CORRECTION = "model", "correction"


@dataclass(frozen=True)
class Message:
    """A download holds `model`, perhaps a `correction`, and each further point of a `Gradient` as an `offset 1`, ...
    from the model. An upload holds an `update`, a `gradient`, or both, and each further gradient as a `change 1`, ...
    from the first. Small differences travel as such, since compressing both ends apart would drown them.
    """

    vectors: dict[str, Vector]
    buffers: Buffers
    """The model's buffers in a download, and their change in an upload. None if it has none."""
    layout: Layout
    client: int | None = None
    """Who sends an upload. A download is the same for all who get it."""

    def with_vectors(self, vectors: dict[str, Vector]) -> "Message":
        return replace(self, vectors=vectors)


def counts(work: Work) -> tuple[int, int]:
    """The model-sized vectors that this work needs sent down, and sends up."""
    if isinstance(work, Descend):
        return 1 + (work.shift is not None or work.recentre is not None), 1 + work.gradient_at_start
    if isinstance(work, Gradient):
        return len(work.points), 1 if work.mix else len(work.points)
    return (1, 0) if isinstance(work, Loss) else (0, 1)


def sources(work: Work) -> tuple[Vector, ...]:
    """The server's vectors that a download is made from."""
    return work.points if isinstance(work, Gradient) else tuple(download_of(work).values())


def download_of(work: Work) -> dict[str, Vector]:
    if isinstance(work, Descend):
        correction = work.shift if work.recentre is None else work.recentre
        return {MODEL: work.start} | ({} if correction is None else {CORRECTION: correction})
    if isinstance(work, Gradient):
        return _first_and_differences(work.points, MODEL, "offset")
    return {MODEL: work.point} if isinstance(work, Loss) else {}


def as_downloaded(work: Work, vectors: dict[str, Vector]) -> Work:
    """The work that a client does, having decoded these vectors of its download."""
    if isinstance(work, Descend):
        correction = "shift" if work.recentre is None else "recentre"
        changes = {"start": vectors[MODEL], correction: vectors.get(CORRECTION, getattr(work, correction))}
        return replace(work, **changes)  # type: ignore[arg-type]
    if isinstance(work, Gradient):
        return replace(work, points=_added_up(list(vectors.values())))
    return replace(work, point=vectors[MODEL]) if isinstance(work, Loss) else work


def upload_of(work: Work, result: Result) -> dict[str, Vector]:
    update = {"update": result.x - work.start} if isinstance(work, Descend) and result.x is not None else {}
    return update | _first_and_differences(result.gradients, "gradient", "change")


def as_uploaded(result: Result, vectors: dict[str, Vector]) -> Result:
    """The result as the server knows it, having decoded these vectors. It has the update in place of `x`."""
    gradients = [vector for name, vector in vectors.items() if name != "update"]
    return replace(result, x=None, update=vectors.get("update"), gradients=_added_up(gradients))


def _first_and_differences(vectors: tuple[Vector, ...], first: str, other: str) -> dict[str, Vector]:
    return {f"{other} {k}" if k else first: each - vectors[0] if k else each for k, each in enumerate(vectors)}


def _added_up(vectors: list[Vector]) -> tuple[Vector, ...]:
    return tuple(vectors[0] + each if k else each for k, each in enumerate(vectors))
