"""Holding the numerical libraries to one thread, as a sum that is split among threads changes in its last bits."""

import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

from threadpoolctl import ThreadpoolController


class _Held(threading.local):
    """This thread's limits. OpenMP and MKL keep a setting for each thread."""

    restore: ExitStack | None = None
    modules = 0
    """How many were imported when the limits were set."""


_held = _Held()


@contextmanager
def one_thread() -> Iterator[None]:
    """Limit what is loaded now. An inner block adds what was imported since, and the outermost one restores all."""
    if _held.restore is not None:
        if _held.modules != len(sys.modules):
            limit_threads(_held.restore)
        yield
        return
    with ExitStack() as restore:
        limit_threads(restore)
        _held.restore = restore
        try:
            yield
        finally:
            _held.restore = None


def limit_threads(restore: ExitStack) -> None:
    """Set the limits, and leave their undoing to `restore`."""
    _held.modules = len(sys.modules)
    if torch := sys.modules.get("torch"):
        # Even if torch reports one thread: that is OpenMP's count, and the MKL linked into torch has its own.
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)
    for library in _libraries(_held.modules):
        if (count := library.get_num_threads()) != 1:
            library.set_num_threads(1)
            restore.callback(library.set_num_threads, count)


@lru_cache(maxsize=1)
def _libraries(modules: int) -> list[Any]:
    """The search is slow, so it is made again only after an import."""
    return ThreadpoolController().lib_controllers
