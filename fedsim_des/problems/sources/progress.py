"""A download's progress, shown if there is a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn


class Bar:
    """What pooch asks of a progress bar."""

    total = 0
    """The bytes to come, or 0 if the server does not say."""

    def __init__(self, progress: Progress, name: str) -> None:
        self.progress, self.task = progress, progress.add_task(name, total=None)

    def update(self, size: int) -> None:
        self.progress.update(self.task, advance=size, total=self.total or None)

    def reset(self) -> None:
        """Pooch counts whole chunks, so at the end it starts again and adds the total."""
        if self.total:
            self.progress.update(self.task, completed=0)

    def close(self) -> None:
        pass


@contextmanager
def download_bar(name: str) -> Iterator[Bar]:
    console = Console(stderr=True)
    columns = TextColumn("{task.description}"), BarColumn(), DownloadColumn(), TransferSpeedColumn()
    with Progress(*columns, TimeRemainingColumn(), console=console, disable=not console.is_terminal) as progress:
        yield Bar(progress, name)
