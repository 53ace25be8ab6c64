"""Numba's cache, renewed whenever any of the code that went into a function changes."""

import hashlib
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any

import numba


def cached_jit(function: Callable[..., Any], inlined: Sequence[ModuleType], **options: Any) -> Any:
    """Numba watches only the date of the function's own file. So its cache's name gets a digest of all the sources."""
    modules = (sys.modules[function.__module__], *inlined)
    digest = hashlib.sha256(b"".join(Path(str(module.__file__)).read_bytes() for module in modules))
    function.__qualname__ += f"_{digest.hexdigest()[:16]}"
    compiled: Any = numba.njit(function, **options)
    with suppress(RuntimeError):  # With no folder to write to, each process compiles for itself.
        compiled.enable_caching()
    return compiled
