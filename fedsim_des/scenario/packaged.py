"""The scenarios that come with the package."""

from pathlib import Path


def packaged() -> dict[str, Path]:
    """Each packaged scenario's file, by name."""
    package = Path(__file__).parents[1]
    # A wheel holds them inside the package, and a checkout beside it.
    folder = package / "scenarios" if (package / "scenarios").is_dir() else package.parent / "scenarios"
    return {path.stem: path for path in sorted(folder.glob("*.yaml"))}
