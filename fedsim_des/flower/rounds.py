"""Where an app's rounds end. A grid is not told, so this watches the strategy, or else the messages."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from flwr.app import Array, Message

from fedsim_des.flower import messages
from fedsim_des.flower.metrics import Metrics

Arrays = dict[str, Array]


class RoundEnds:
    """`close` is called once at the end of the app's start, and then at the end of each round."""

    def __init__(self, close: Callable[[dict[str, float]], None]) -> None:
        self.metrics, self._close = Metrics(), close
        self.model: Arrays = {}
        """The server's, when the last round closed."""
        self._latest: Arrays = {}
        """The last that it is known to have had."""
        self._started = self._led = self._open = self._trained = False

    @contextmanager
    def led_by(self, strategy: Any, method: str, arrays: Callable[..., Arrays]) -> Iterator[None]:
        """Begin a round whenever the strategy's `method` is called. `arrays` finds the model in its arguments."""
        configure = getattr(strategy, method)

        def begin(*arguments: Any, **named: Any) -> Any:
            self._latest = arrays(*arguments, **named)
            self._next()
            self._open = True
            return configure(*arguments, **named)

        with patch.object(self, "_led", True), patch.object(strategy, method, begin):
            yield

    def holds(self, model: Arrays) -> None:
        """Note the model that a strategy ended with."""
        self._latest = model or self._latest

    def sending(self, batch: list[Message]) -> None:
        """With no strategy, a round ends when the server, having had replies, sends another model out for training."""
        for message in () if self._led else batch:
            self.holds(sent := messages.arrays(message.content))
            if messages.category(message) == "train":
                if not self._started or (self._trained and (not sent or _bytes(sent) != _bytes(self.model))):
                    self._next()
                return

    def received(self, replies: list[Message]) -> None:
        for reply in replies:
            self.metrics.add(reply)
            self._open = True
            self._trained |= reply.has_content() and messages.category(reply) == "train"

    def end(self) -> None:
        if not self._started:
            self._started = True
            self._close({})
            self._open = True
        if self._open:
            self._next()
        self.model = self._latest  # Replies that came together may have made several.

    def _next(self) -> None:
        self.model, self._started, self._open, self._trained = self._latest, True, False, False
        self._close(self.metrics.take())


def _bytes(arrays: Arrays) -> list[bytes]:
    return [array.data for array in arrays.values()]
