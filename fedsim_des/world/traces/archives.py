"""Traces in a zip, which are read without being unpacked to disk."""

import zipfile
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

MOST_BYTES = 2**30
"""For one file, and for all that is read from one zip."""
MOST_MEMBERS = 100_000


def is_zip(path: Path) -> bool:
    return path.suffix.lower() == ".zip" and path.is_file()


def members(archive: zipfile.ZipFile, within: Sequence[str]) -> list[zipfile.Path]:
    """The files that `within` comes to, in the order of their names. It is the parts of a file, a folder or a glob."""
    files = {
        parts: item
        for item in archive.infolist()
        if not item.is_dir() and not _is_hidden(parts := PurePosixPath(item.filename.replace("\\", "/")).parts)
    }
    names = [name for name in files if name[: len(within)] == tuple(within)]
    if not (names := names or [name for name in files if _matches(name, within)]):
        top = ", ".join(sorted({name[0] for name in files})[:8]) or "nothing"
        raise ValueError(f"no file in it matches '{'/'.join(within) or '*'}'; it holds {top}")
    chosen = [files[name] for name in sorted(names)]
    if len(chosen) > MOST_MEMBERS or sum(item.file_size for item in chosen) > MOST_BYTES:
        raise ValueError(f"at most {MOST_MEMBERS:,} files, of 1 GiB in all, are read from a zip; name a part of it")
    for item in chosen:
        try:
            archive.open(item).close()
        except RuntimeError:
            raise ValueError(f"{item.filename} has a password or a rare compression; unpack it first") from None
    return [zipfile.Path(archive, item.filename) for item in chosen]


def _is_hidden(name: Sequence[str]) -> bool:
    return not name or any(part.startswith(".") or part == "__MACOSX" for part in name)


def _matches(name: Sequence[str], pattern: Sequence[str]) -> bool:
    if not pattern or not name:
        return not (pattern or name)
    if pattern[0] == "**":
        return len(pattern) == 1 or any(_matches(name[skipped:], pattern[1:]) for skipped in range(len(name)))
    return (name[0] == pattern[0] or fnmatchcase(name[0], pattern[0])) and _matches(name[1:], pattern[1:])
