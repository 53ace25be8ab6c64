"""The errors and warnings that users are meant to read."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class InputError(ValueError):
    """Bad input. The command line prints the message without a traceback and exits with status 2.

    `key` is the path to the offending value, from the options being validated, or else from the top of the
    scenario. The loader turns it into a file and a line.
    """

    def __init__(self, message: str, key: tuple[str | int, ...] = ()) -> None:
        super().__init__(message)
        self.key = key


class InputWarning(UserWarning):
    """The study can run, but the user should know this about its input."""


@contextmanager
def collected_notes() -> Iterator[list[str]]:
    """A list that holds, once the block is over, the text of each `InputWarning` raised in it."""
    notes: list[str] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", InputWarning)
        yield notes
    notes += [str(warning.message) for warning in caught if warning.category is InputWarning]


def unknown(what: str, name: object, valid: Iterable[str], advice: str | None = None) -> str:
    """The message for a name that is not one of `valid`, with the `advice`, or else the nearest one."""
    names = sorted(valid)
    nearest = get_close_matches(str(name).lower(), names, n=1, cutoff=0.5)
    hint = f" {advice}." if advice else f" Did you mean '{nearest[0]}'?" if nearest else ""
    return f"unknown {what} '{name}'.{hint} " + (f"Valid: {', '.join(names)}" if names else "None is taken here")
