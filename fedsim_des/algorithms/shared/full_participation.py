"""Rounds that need every client."""

from fedsim_des.algorithms.algorithm import Algorithm
from fedsim_des.algorithms.shared.schedules import Schedule
from fedsim_des.core.work import Vector
from fedsim_des.federation.exchange import Assignment
from fedsim_des.federation.federation import Federation
from fedsim_des.federation.records import Reply
from fedsim_des.federation.setting import Setting


class FullParticipation(Algorithm):
    """A method whose every round is a full synchronisation."""

    lr: Schedule = 0.1  # type: ignore[assignment]
    """The learning rate: a number, or a schedule over rounds."""

    def reads_numbers(self) -> bool:
        return False

    def check(self, setting: Setting) -> None:
        super().check(setting)
        if self.secure_aggregation:
            self.secure_aggregation.check_everyone_answers(setting, setting.clients)

    def contacts_everyone(self) -> bool:
        return True

    def vectors_held(self, setting: Setting) -> int:
        return setting.clients

    async def average(self, x: Vector, work: Assignment, fed: Federation) -> tuple[Vector, list[Reply]]:
        """The weighted mean of where all clients' descents from x end, and their replies."""
        replies = await fed.ask(fed.everyone(), work, retry=True)
        return x + fed.aggregate(replies, fed.shares[[reply.client for reply in replies]]), replies
