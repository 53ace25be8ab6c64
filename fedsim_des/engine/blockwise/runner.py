"""A whole backend from the primitives."""

from collections.abc import Sequence
from functools import cached_property

from fedsim_des.core.work import Descend, Gradient, Loss, Result
from fedsim_des.engine.backend import Scored, Scores, Share
from fedsim_des.engine.blockwise import descent
from fedsim_des.engine.blockwise.blocks import Block, blocks
from fedsim_des.engine.blockwise.evaluation import Evaluator
from fedsim_des.engine.blockwise.primitives import Primitives
from fedsim_des.engine.task import Task

_KINDS = {Descend: descent.descents, Gradient: descent.gradients, Loss: descent.losses}


class Blockwise(Primitives):
    """Sorts jobs into blocks, and takes each block through the descent rule step by step."""

    def plan(self, tasks: Sequence[Task]) -> list[Block]:
        return list(blocks(self, tasks))

    def run(self, tasks: Sequence[Task], share: Share) -> list[Result | None]:
        def compute(block: Block) -> list[Result]:
            members = [tasks[index] for index in block.members]
            return _KINDS[type(members[0].work)](self, members)

        planned = self.plan(tasks)
        alone = self.objective.augment is not None and self.objective.augment.uses_globals
        heavy = not alone and any(self.heavy(block.width) for block in planned)
        results: list[Result | None] = [None] * len(tasks)
        for block, found in zip(planned, share(compute, planned, heavy), strict=True):
            for index, result in zip(block.members, found, strict=True):
                results[index] = result
        return results

    @cached_property
    def evaluator(self) -> Evaluator:
        return Evaluator(self)

    def evaluate(self, points: Sequence[Scored], metrics: Sequence[str], share: Share) -> list[Scores]:
        return self.evaluator.evaluate(points, metrics, share)
